function runs(command) {
  try {
    return new Deno.Command(command, { args: ["--version"] }).outputSync().success;
  } catch {
    return false;
  }
}

const chosen = Deno.env.get("SLUICE_NATS_SERVER");

/** The server to test against, if there is one. Debian's is outside an ordinary user's PATH. */
export const NATS_SERVER = (chosen ? [chosen] : ["nats-server", "/usr/sbin/nats-server"]).find(
  runs,
);
