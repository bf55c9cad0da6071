// Starts `optdsl lsp`, and restarts it when the setting `optdsl.serverCommand` changes.

const vscode = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;
let pendingRestart = Promise.resolve();

async function startClient(fileEvents) {
  const [command, ...args] = vscode.workspace.getConfiguration("optdsl").get("serverCommand");
  const documentSelector = ["file", "untitled"].map((scheme) => ({ scheme, language: "optdsl" }));
  const options = { documentSelector, synchronize: { fileEvents } };
  client = new LanguageClient("optdsl", "optdsl", { command, args }, options);
  try {
    await client.start();
  } catch {
    vscode.window.showErrorMessage(
      `Cannot start "${[command, ...args].join(" ")}". Run pip install "optdsl[editor]", ` +
        "and set optdsl.serverCommand to that environment's program.",
    );
  }
}

async function stopClient() {
  if (client?.isRunning()) {
    await client.stop();
  }
}

function activate(context) {
  const fileEvents = vscode.workspace.createFileSystemWatcher("**/*.opt");
  const start = () => startClient(fileEvents);
  // A server that does not stop in time must not prevent the next one from starting.
  const restart = () => (pendingRestart = pendingRestart.then(stopClient).then(start, start));
  const listener = vscode.workspace.onDidChangeConfiguration((event) => {
    if (event.affectsConfiguration("optdsl.serverCommand")) {
      restart();
    }
  });
  context.subscriptions.push(fileEvents, listener);
  return restart();
}

module.exports = { activate, deactivate: () => pendingRestart.then(stopClient) };
