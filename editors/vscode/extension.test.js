// Loads the entry point of optdsl.vsix with a mock of the `vscode` module, against the real server.
// OPTDSL_PYTHON names a Python that has optdsl[editor].

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const Module = require("node:module");
const os = require("node:os");
const path = require("node:path");
const { test } = require("node:test");

const python = process.env.OPTDSL_PYTHON ?? "python3";

/** Returns `members`, in which any other property is a stub that can be called or extended. */
function createMock(members = {}) {
  return new Proxy(function () {}, {
    get: (target, name) =>
      name in members ? members[name]
      : name in target || name === "then" || typeof name === "symbol" ? target[name]
      : (members[name] = createMock()),
    apply: () => createMock(),
  });
}

function createVscode(serverCommand, onDiagnostics, onError) {
  const parseUri = (text) => ({ scheme: text.split(":")[0], toString: () => text });
  const document = {
    uri: parseUri("untitled:rule"),
    languageId: "optdsl",
    version: 1,
    getText: () => "optimizer rule():\n    param -= gard\n",
  };
  return createMock({
    version: "1.200.0",
    env: { appName: "mock", language: "en" },
    Uri: { parse: parseUri },
    EventEmitter: class {
      listeners = [];
      event = (listener) => this.listeners.push(listener) && createMock();
      fire = (value) => this.listeners.forEach((listener) => listener(value));
      dispose() {}
    },
    CancellationTokenSource: class {
      token = { isCancellationRequested: false };
    },
    CancellationError: class extends Error {},
    Diagnostic: class {
      constructor(range, message) {
        this.message = message;
      }
    },
    languages: createMock({
      match: () => 10,
      createDiagnosticCollection: () => createMock({ set: (_, items) => onDiagnostics(items) }),
    }),
    window: createMock({
      tabGroups: createMock({ all: [] }),
      visibleTextEditors: [],
      activeTextEditor: undefined,
      showErrorMessage: async (message) => void onError(message),
    }),
    workspace: createMock({
      workspaceFolders: undefined,
      rootPath: undefined,
      textDocuments: [document],
      notebookDocuments: [],
      getConfiguration: () => ({ get: (key, fallback) => ({ serverCommand })[key] ?? fallback }),
    }),
  });
}

function loadPackagedExtension(context, vscode) {
  const directory = fs.mkdtempSync(path.join(os.tmpdir(), "optdsl-vsix-"));
  context.after(() => fs.rmSync(directory, { recursive: true }));
  execFileSync(python, ["-m", "zipfile", "-e", path.join(__dirname, "optdsl.vsix"), directory]);
  const root = path.join(directory, "extension");
  const { main, contributes } = require(path.join(root, "package.json"));
  for (const file of [contributes.grammars[0].path, contributes.languages[0].configuration]) {
    assert.ok(fs.existsSync(path.join(root, file)), file);
  }
  const loadModule = Module._load;
  context.mock.method(Module, "_load", (name, ...rest) =>
    name === "vscode" ? vscode : loadModule(name, ...rest),
  );
  return require(path.join(root, main));
}

test("the extension starts the server and receives diagnostics", async (context) => {
  const { promise, resolve, reject } = Promise.withResolvers();
  const vscode = createVscode([python, "-m", "optdsl", "lsp"], resolve, reject);
  const extension = loadPackagedExtension(context, vscode);
  context.after(extension.deactivate);
  await extension.activate({ subscriptions: [] });
  assert.match((await promise)[0].message, /unknown name `gard`/);
});

test("a missing program gives installation instructions", async (context) => {
  const messages = [];
  const command = [path.join(__dirname, "absent"), "lsp"];
  const vscode = createVscode(command, assert.fail, (message) => messages.push(message));
  await loadPackagedExtension(context, vscode).activate({ subscriptions: [] });
  assert.match(messages.join("\n"), /pip install "optdsl\[editor\]"/);
});
