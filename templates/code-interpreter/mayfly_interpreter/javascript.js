// Runs a context's cells in Node.js. `javascript.py` starts it, and sends it each cell.
//
// Cells run as they do in a browser's console: one may await at its top level, and declare a name again.

"use strict";

const acorn = require("acorn");
const inspector = require("node:inspector");
const net = require("node:net");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

/** @typedef {{code: string, env: Record<string, string>}} Cell */
/** @typedef {Record<string, unknown>} Event */
/** @typedef {{start: number, end: number, text: string}} Edit */

/** The global function that stands for `import`, which the code that an inspector runs cannot use. */
const IMPORT = "__import";
/** The global through which a value comes back from the inspector. */
const HANDOVER = "__handover";
const MAX_JSON_BYTES = 1 << 20;

const session = new inspector.Session();

/** Gives the statement that binds what an `import` statement would.
 * @param {import("acorn").ImportDeclaration} statement */
function bindingOf({ source, specifiers }) {
  const options = String(source.value).endsWith(".json") ? ', { with: { type: "json" } }' : "";
  const module = `await ${IMPORT}(${source.raw}${options})`;
  const bindings = specifiers.map((specifier) => {
    if (specifier.type === "ImportNamespaceSpecifier") return `${specifier.local.name} = ${module}`;
    if (specifier.type === "ImportDefaultSpecifier") return `{ default: ${specifier.local.name} } = ${module}`;
    const name = specifier.imported.type === "Identifier" ? specifier.imported.name : specifier.imported.raw;
    return `{ ${name}: ${specifier.local.name} } = ${module}`;
  });
  return bindings.length > 0 ? `const ${bindings.join(", ")};` : `void (${module});`;
}

/** Gives the change that makes a module's statement a script's, if it needs one.
 * @param {import("acorn").Program["body"][number]} statement
 * @returns {Edit[]} */
function editsOf(statement) {
  const { start, end } = statement;
  if (statement.type === "ImportDeclaration") return [{ start, end, text: bindingOf(statement) }];
  if (statement.type !== "ExportNamedDeclaration" && statement.type !== "ExportDefaultDeclaration") return [];
  return [{ start, end: statement.declaration?.start ?? end, text: "" }];
}

/** Rewrites the imports and exports of a cell. Code that cannot be parsed is left for V8 to refuse.
 * @param {string} code */
function asScript(code) {
  if (!/\b(import|export)\b/.test(code)) return code;
  /** @type {import("acorn").Token[]} */
  const tokens = [];
  let program;
  try {
    const allowed = { allowAwaitOutsideFunction: true, allowImportExportEverywhere: true };
    program = acorn.parse(code, { ecmaVersion: "latest", sourceType: "script", onToken: tokens, ...allowed });
  } catch {
    return code;
  }

  const edits = program.body.flatMap(editsOf);
  for (const [index, { type, start, end }] of tokens.entries()) {
    const isCalled = type.keyword === "import" && tokens[index + 1].type === acorn.tokTypes.parenL;
    if (isCalled) edits.push({ start, end, text: IMPORT });
  }
  edits.sort((one, other) => other.start - one.start);
  return edits.reduce((edited, { start, end, text }) => edited.slice(0, start) + text + edited.slice(end), code);
}

/** Gives the value that the inspector has described. The inspector answers these calls before they return.
 * @param {inspector.Runtime.RemoteObject} remote
 * @returns {unknown} */
function valueOf({ objectId, value, unserializableValue }) {
  if (objectId === undefined) return unserializableValue ? vm.runInThisContext(unserializableValue) : value;
  const functionDeclaration = `function (value) { globalThis.${HANDOVER} = value }`;
  session.post("Runtime.callFunctionOn", { objectId, functionDeclaration, arguments: [{ objectId }] });
  session.post("Runtime.releaseObject", { objectId });
  const handed = Reflect.get(globalThis, HANDOVER);
  Reflect.deleteProperty(globalThis, HANDOVER);
  return handed;
}

/** Runs a script, and gives the value of its last expression. An interrupt rejects it.
 * @param {string} expression
 * @returns {Promise<unknown>} */
function evaluate(expression) {
  return new Promise((resolve, reject) => {
    const interrupt = () => reject(Object.assign(new Error("the code was interrupted"), { name: "KeyboardInterrupt" }));
    process.removeAllListeners("SIGINT").on("SIGINT", interrupt);

    /** @type {(error: Error | null, outcome: inspector.Runtime.EvaluateReturnType) => void} */
    const settle = (error, outcome) => {
      if (error) return interrupt();
      const value = valueOf(outcome.result);
      if (outcome.exceptionDetails) return reject(value);
      // A promise is waited for, since code often ends by calling an async function.
      Promise.resolve(value).then(resolve, reject);
    };
    const request = { expression, replMode: true, awaitPromise: true };
    const begin = () => session.post("Runtime.evaluate", request, settle);
    try {
      // No handler can run during a loop that never yields, so this has V8 end it.
      vm.runInNewContext("begin()", { begin }, { breakOnSigint: true });
    } catch {
      interrupt();
    }
  });
}

/** Gives the JSON form of an array or a plain object, unless it has none or that is too large.
 * @param {unknown} value */
function jsonOf(value) {
  if (!Array.isArray(value) && Object.getPrototypeOf(value ?? 0) !== Object.prototype) return undefined;
  try {
    return JSON.stringify(value).length <= MAX_JSON_BYTES ? value : undefined;
  } catch {
    return undefined;
  }
}

/** @param {unknown} thrown
 * @returns {Event} */
function errorOf(thrown) {
  if (!util.types.isNativeError(thrown)) {
    const value = util.inspect(thrown);
    return { type: "error", name: "Error", value, traceback: `Uncaught ${value}` };
  }
  const { name, message, stack } = thrown;
  const frames = (stack ?? "").split("\n").filter((line) => /^ +at /.test(line));
  const own = frames.findIndex((frame) => frame.includes("node:inspector") || frame.includes(__filename));
  const traceback = [`${name}: ${message}`, ...frames.slice(0, own < 0 ? undefined : own)].join("\n");
  return { type: "error", name: String(name), value: String(message), traceback };
}

/** @param {string} code
 * @returns {Promise<Event[]>} */
async function run(code) {
  try {
    const value = await evaluate(asScript(code));
    if (value === undefined) return [];
    const text = typeof value === "string" ? value : util.inspect(value);
    return [{ type: "result", is_main_result: true, text, json: jsonOf(value) }];
  } catch (thrown) {
    return [errorOf(thrown)];
  }
}

/** Applies what has changed in the kernel's variables, and leaves alone those that only the code has changed.
 * @param {Record<string, string | undefined>} before
 * @param {Record<string, string>} now */
function updateEnvironment(before, now) {
  for (const name of Object.keys({ ...before, ...now })) {
    if (!(name in now)) delete process.env[name];
    else if (now[name] !== before[name]) process.env[name] = now[name];
  }
}

/** Runs cells until the kernel hangs up.
 * @param {number} fd The socket to the kernel.
 * @param {NodeJS.Require} require
 * @param {Function} load Does what `import()` does. */
exports.serve = async (fd, require, load) => {
  Object.assign(globalThis, { require, [IMPORT]: load });
  process.argv.length = 1;
  // A child process would otherwise run the starter again.
  process.execArgv.length = 0;
  // A failure in the background is printed, and loses no variables.
  process.on("uncaughtException", (error) => console.error(error));
  session.connect();

  const channel = new net.Socket({ fd });
  let environment = { ...process.env };
  for await (const line of readline.createInterface({ input: channel })) {
    /** @type {Cell} */
    const { code, env } = JSON.parse(line);
    updateEnvironment(environment, env);
    environment = env;

    const events = await run(code);
    // A pipe that was full may still hold output back.
    await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((done) => stream.write("", done))));
    for (const event of [...events, { type: "end_of_execution" }]) channel.write(`${JSON.stringify(event)}\n`);
  }
  process.exit();
};
