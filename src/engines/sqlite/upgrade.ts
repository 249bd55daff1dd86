import { MAX_OFFSET, OFFSET_BITS, SCHEMA } from "./schema.ts";

/** The tables that have changed. The large ones, `messages` and `letters`, are not touched. */
const CHANGED = ["topics", "partitions", "groups", "positions", "attempts"];
const FIRST_ROW = `p.id << ${OFFSET_BITS}`;
const PLACE = `JOIN partitions p ON p.topic = old.topic AND p.number = old.number
  JOIN groups g ON g.name = old.group_name`;

/** Turns format 1 into format 2. It has to run in one transaction. */
export const UPGRADE = `
  ${CHANGED.map((table) => `ALTER TABLE ${table} RENAME TO old_${table};`).join("\n")}
  ${SCHEMA}
  INSERT INTO topics (
    name, epoch, created, partitions, capacity, retain_messages, retain_age, max_waiting
  ) SELECT * FROM old_topics;
  INSERT INTO partitions (id, topic, number, start, trimmed)
    SELECT id, topic, number, start, min(start, coalesce((
      SELECT min(m.id) & ${MAX_OFFSET} FROM messages m
      WHERE m.id BETWEEN ${FIRST_ROW} AND ${FIRST_ROW} | ${MAX_OFFSET}
    ), start)) FROM old_partitions p;
  INSERT INTO groups (name, topics, ordering) SELECT * FROM old_groups;
  INSERT INTO positions (partition, consumer, frontier, reach)
    SELECT p.id, g.id, settled, max(reach - settled, 0) FROM old_positions old ${PLACE};
  INSERT INTO attempts (message, consumer, spent, error)
    SELECT ${FIRST_ROW} | old.offset, g.id, spent, error FROM old_attempts old ${PLACE}
    JOIN positions ON partition = p.id AND consumer = g.id WHERE old.offset >= frontier;
  ${CHANGED.map((table) => `DROP TABLE old_${table};`).join("\n")}
`;
