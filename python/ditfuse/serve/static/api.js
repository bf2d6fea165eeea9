// Calls to the server.

const PATIENCE_MS = 15000;

export const storedKey = () => sessionStorage.getItem("key");
export const storeKey = (key) => sessionStorage.setItem("key", key);
export const jobPath = (job) => `v1/${job.object}s/${job.id}`;

/** Throws an Error with the reply's `status`, `code` and `param`. */
export async function call(path, options = {}) {
  const key = storedKey();
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const stalled = new AbortController();
  // An upload may rightly take long.
  const timer = options.body ? null : setTimeout(() => stalled.abort(), PATIENCE_MS);
  const response = await fetch(path, { ...options, headers, signal: stalled.signal }).catch(() => null);
  clearTimeout(timer);
  if (!response) throw new Error("The server does not answer.");
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const { message = `The server answers with error ${response.status}.`, code, param } = body?.error ?? {};
  throw Object.assign(new Error(message), { status: response.status, code, param });
}

export async function read(path, options) {
  // A seed can be too large for a JavaScript number.
  const exact = (name, value, context) =>
    name === "seed" && typeof value === "number" ? BigInt(context?.source ?? value) : value;
  const response = await call(path, options);
  return JSON.parse(await response.text(), exact);
}

/** Queues a job from [name, text or Blob] pairs. FormData would turn each of a prompt's newlines into CR LF. */
export function post(path, fields) {
  const boundary = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const parts = fields.flatMap(([name, value]) => {
    const filename = value instanceof Blob ? '; filename="upload"' : "";
    return [`--${boundary}\r\nContent-Disposition: form-data; name="${name}"${filename}\r\n\r\n`, value, "\r\n"];
  });
  const headers = { "Content-Type": `multipart/form-data; boundary=${boundary}`, Prefer: "respond-async" };
  return read(path, { method: "POST", headers, body: new Blob([...parts, `--${boundary}--\r\n`]) });
}
