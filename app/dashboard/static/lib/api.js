// Paths are relative, so that the dashboard also works under a proxy's prefix.
import { h } from "./dom.js";

const KEY = "slackwater.key";
const PATIENCE_MS = 20_000;
const TURN_MS = 1000;
const MOST_TURNS = 60;

export class ApiError extends Error {
  /** A status of 0 means that nothing answered. */
  constructor(status, body) {
    const fallback = status ? `The service answered ${status}.` : "The service does not answer.";
    super(body?.error?.message ?? fallback);
    this.status = status;
    this.code = body?.error?.code;
  }
}

/** The key is forgotten when the tab closes. */
export function setKey(key) {
  if (key) sessionStorage.setItem(KEY, key);
  // What a user has typed and where they have been goes with their key.
  else sessionStorage.clear();
}

export const getKey = () => sessionStorage.getItem(KEY);

function authorization() {
  const key = getKey();
  return key ? { Authorization: `Bearer ${key}` } : {};
}

export function get(path, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return call(search.size ? `${path}?${search}` : path, {
    headers: authorization(),
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
}

/** Headers with which a call takes effect once, however often it is sent. */
export function once() {
  // `randomUUID` exists only on pages that came over TLS.
  return { "Idempotency-Key": crypto.getRandomValues(new Uint32Array(4)).join("-") };
}

export function remove(path) {
  return call(path, { method: "DELETE", headers: authorization() });
}

const sending = (method) => (path, body = {}, more = {}) => {
  const headers = { ...authorization(), ...more, "Content-Type": "application/json" };
  return call(path, { method, headers, body: JSON.stringify(body) });
};
export const [post, change] = [sending("POST"), sending("PATCH")];

/** The service reads one table at a time, so this asks again until its turn has come. */
export async function whenFree(attempt) {
  for (let left = MOST_TURNS; ; left--) {
    try {
      return await attempt();
    } catch (error) {
      if (error.code !== "busy" || !left) throw error;
    }
    await new Promise((resolve) => setTimeout(resolve, TURN_MS));
  }
}

async function call(path, options, read = "json") {
  const reply = await fetch(path, { ...options, cache: "no-store" }).catch(() => {
    throw new ApiError(0);
  });
  const body = await reply[reply.ok ? read : "json"]().catch(() => undefined);
  if (!reply.ok || body === undefined) throw new ApiError(reply.status, body);
  return body;
}

/** Through XMLHttpRequest, since fetch cannot tell how much has been sent. */
export function upload(file, more, onProgress, signal) {
  const form = new FormData();
  form.append("purpose", "batch");
  form.append("file", file);
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", "v1/files");
    request.responseType = "json";
    const headers = { ...authorization(), ...more };
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onloadend = () => {
      if (request.status === 200) resolve(request.response);
      else reject(new ApiError(request.status, request.response));
    };
    signal.onabort = () => request.abort();
    request.send(form);
  });
}

/** For a file that the service makes when it is asked, and that may be refused. */
export async function downloadMade(path, filename) {
  const href = URL.createObjectURL(await call(path, { headers: authorization() }, "blob"));
  h("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), PATIENCE_MS);
}

export async function download(fileId) {
  // A form that is refused would replace the page, so find out first.
  await get(`v1/files/${encodeURIComponent(fileId)}`);
  const fields = { file_id: fileId, key: getKey() ?? "" };
  const form = h(
    "form",
    { method: "post", action: "dashboard/download", hidden: true },
    Object.entries(fields).map(([name, value]) => h("input", { type: "hidden", name, value })),
  );
  document.body.append(form);
  form.submit();
  form.remove();
}
