// A shell on a terminal in a sandbox, from its start until it is killed.

import { call, failedWith, path, request } from "../client/api.js";
import { storedKey } from "../client/session.js";
import { events } from "../client/streams.js";
import { complain } from "../ui/toast.js";

/** Shells that could not be killed when their terminals closed, as pairs of a sandbox and a process. */
const LEFT = "mayfly.shells";
/** A guest can ask its terminal questions, and never read the answers. */
const MOST_UNSENT = 4 * 1024 ** 2;
const SCRIPT = "if command -v bash >/dev/null; then exec bash -l; else exec sh -l; fi";

/** @typedef {{rows: number, cols: number}} Size */

/** @returns {[sandbox: string, process: string][]} */
const left = () => JSON.parse(sessionStorage.getItem(LEFT) ?? "[]");

/** @param {string} sandbox @param {string} process @param {boolean} isLeft */
function note(sandbox, process, isLeft) {
  const others = left().filter((pair) => pair[0] !== sandbox || pair[1] !== process);
  sessionStorage.setItem(LEFT, JSON.stringify(isLeft ? [...others, [sandbox, process]] : others));
}

/** @param {string} sandbox @param {string} process @param {string | null} key */
async function kill(sandbox, process, key) {
  note(sandbox, process, false);
  try {
    await call("DELETE", path`/v1/sandboxes/${sandbox}/processes/${process}`, { key, keepalive: true });
  } catch (error) {
    if (failedWith(error, "not_found", "sandbox_ended")) return;
    if (failedWith(error, "unreachable", "not_ready", "no_answer", "conflict")) note(sandbox, process, true);
    throw new Error(`The terminal's shell may still be running: ${error instanceof Error ? error.message : error}`);
  }
}

/** Kills the shells that were left in a sandbox, now that doing so would not wake it. @param {Api.Sandbox} sandbox */
export function killLeftShells({ id, status }) {
  if (status !== "running") return;
  for (const [sandbox, process] of left()) {
    if (sandbox === id) kill(sandbox, process, storedKey()).catch(complain);
  }
}

/** @param {() => Api.Sandbox} now @param {Size} size */
export async function startShell(now, size) {
  const [sandbox, key] = [now().id, storedKey()];
  const json = { argv: ["sh", "-c", SCRIPT], pty: size, open_stdin: true, hold: true };
  /** @type {{id: string}} */
  const { id } = await call("POST", path`/v1/sandboxes/${sandbox}/processes`, { json, key });
  const route = path`/v1/sandboxes/${sandbox}/processes/${id}`;
  const closing = new AbortController();
  const { signal } = closing;
  /** @type {"attached" | "cut off" | "ended"} */
  let state = "attached";
  let offset = 0;
  let unsent = new Blob();
  /** @type {Size | undefined} */
  let newSize;
  let isSending = false;
  let hasHadCommand = false;

  /** One request at a time keeps the keys in order, and holds only one connection. */
  async function send() {
    if (isSending) return;
    isSending = true;
    try {
      while (state === "attached" && (newSize || unsent.size)) {
        const [json, body] = [newSize, unsent];
        [newSize, unsent] = [undefined, new Blob()];
        if (json) await call("POST", `${route}/resize`, { json, signal });
        if (body.size) await call("POST", `${route}/stdin`, { body, signal });
      }
    } catch (error) {
      if (state === "attached") complain(error);
    } finally {
      isSending = false;
    }
  }

  return {
    /**
     * Passes on its output from where it was left, no faster than `show` takes it. Gives its exit code.
     * @param {(output: Uint8Array | string) => Promise<void>} show @returns {Promise<number>}
     */
    async follow(show) {
      signal.throwIfAborted();
      state = "attached";
      try {
        const query = { offset, encoding: "base64", hold: true };
        const response = await request("GET", `${route}/output`, { query, signal });
        send();
        for await (const { name, data } of events(response)) {
          if (name === "exit") {
            state = "ended";
            return data.exit_code;
          }
          if (name === "gap") await show("\r\n[some output was lost]\r\n");
          if (name === "stdout") await show(Uint8Array.from(atob(data.chunk), (byte) => byte.charCodeAt(0)));
          offset = data.offset ?? offset;
        }
        throw new Error("The connection was closed.");
      } catch (error) {
        if (state === "attached") state = failedWith(error, "not_found", "sandbox_ended") ? "ended" : "cut off";
        throw error;
      }
    },

    /** @param {string | Uint8Array<ArrayBuffer>} input */
    type(input) {
      if (state !== "attached") return;
      if (unsent.size > MOST_UNSENT) return complain("The shell is not reading its input, so some has been dropped.");
      hasHadCommand ||= typeof input === "string" && input.includes("\r");
      unsent = new Blob([unsent, input]);
      send();
    },

    /** Whether something that was started in it may still be running. */
    mayBeBusy: () => hasHadCommand && state !== "ended",

    /** @param {Size} size */
    resize({ rows, cols }) {
      newSize = { rows, cols };
      send();
    },

    /** Kills it and all that it started: at once, or if its sandbox may not be running, when that is next seen to be. */
    async close() {
      const was = state;
      state = "ended";
      closing.abort();
      if (was === "attached" && now().status !== "paused") await kill(sandbox, id, key);
      else if (was !== "ended") note(sandbox, id, true);
    },
  };
}
