import { unpack } from "../support/fixtures.ts";
import { startServer } from "./server.ts";

/** A server on a copy of the store in `archive`. */
export async function startServerOn(archive) {
  const server = await startServer();
  await server.kill();
  Deno.removeSync(`${server.dir}/jetstream`, { recursive: true });
  unpack(archive, server.dir);
  server.port = -1; // Another test may have taken the old one.
  await server.start();
  return server;
}
