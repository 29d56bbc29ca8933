// A shell tool for a model's tool-calling loop. docs/e2b.md shows how to start the server.
// Try it with: npm install && npm start -- 'echo hi > note' 'cat note'
import { CommandExitError, Sandbox, TimeoutError } from "e2b";

for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL"]) {
  // Without them, the SDK would send the commands to E2B's own service.
  if (!process.env[name]) throw new Error(`Set ${name} to the URL of smolpack api.`);
}

export const definition = {
  name: "shell",
  description: "Run a bash command in a Linux machine whose files last between calls.",
  input_schema: {
    type: "object",
    properties: { command: { type: "string" } },
    required: ["command"],
  },
};

// A conversation that goes quiet is paused, and its next call resumes it.
export function startMachine(): Promise<Sandbox> {
  return Sandbox.create({ timeoutMs: 300_000, lifecycle: { onTimeout: "pause", autoResume: true } });
}

export async function shell(machine: Sandbox, input: { command: string }): Promise<string> {
  try {
    const done = await machine.commands.run(input.command, { timeoutMs: 120_000 });
    return (done.stdout + done.stderr).slice(-20_000);
  } catch (error) {
    // A model needs to see a failure, so these are results and not exceptions.
    if (error instanceof CommandExitError) {
      return `${(error.stdout + error.stderr).slice(-20_000)}[exit code ${error.exitCode}]`;
    }
    if (error instanceof TimeoutError) return "[the command timed out]";
    throw error;
  }
}

if (import.meta.filename === process.argv[1]) {
  const machine = await startMachine();
  try {
    for (const command of process.argv.slice(2)) console.log(await shell(machine, { command }));
  } finally {
    await machine.kill();
  }
}
