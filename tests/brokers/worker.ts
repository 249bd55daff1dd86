// A process that reads the topic "t" until it is killed. Prints each message as it starts on it.

const [module, address, group] = Deno.args;
const { join } = await import(module);
const say = (line) => Deno.stdout.writeSync(new TextEncoder().encode(`${line}\n`));
const { broker } = await join({ address });
const subscription = broker.subscribe("t", async ({ key, payload }) => {
  say(`${key} ${payload} ${Date.now()}`);
  await new Promise((resolve) => group && setTimeout(resolve, 5));
}, group ? { group } : {});
await subscription.ready;
say("ready");
