// Loses a broker at an exact point, which a kill cannot.

/**
 * Lets nothing more out of a connection from the first message whose subject matches. Resolves once
 * the server has all that came before, and the connection is closed.
 */
export async function loseAt({ connection }, pattern) {
  const publish = connection.publish.bind(connection);
  await new Promise((resolve) => {
    connection.publish = (subject, ...rest) => {
      if (!pattern.test(subject)) return publish(subject, ...rest);
      connection.publish = () => {};
      resolve(undefined);
    };
  });
  await connection.flush();
  await connection.close();
}
