// Stores the token and sends requests with it. It is not a cookie: a browser would send that to every port of this
// machine, and agents can listen on those.

export class UnauthorizedError extends Error {}
export class RequestError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// Signing out changes `localStorage.signOutId`, which a tab that was suspended or discarded also finds.
const getSignOutId = () => localStorage.signOutId ?? "";
const isSignedOutElsewhere = () => sessionStorage.signOutId !== getSignOutId();
if (sessionStorage.signOutId !== undefined && isSignedOutElsewhere()) sessionStorage.clear();
sessionStorage.signOutId = getSignOutId();
for (const name of ["storage", "pageshow"]) addEventListener(name, () => isSignedOutElsewhere() && location.reload());

let token = sessionStorage.token ?? localStorage.token ?? "";
let proof = null;

export const isSignedIn = () => Boolean(token);
export const isTokenRemembered = () => Boolean(token) && localStorage.token === token;

/** Takes the token, or a whole sign-in link. */
export function signIn(text) {
  sessionStorage.token = token = (new URLSearchParams(text.split("#")[1]).get("token") ?? text).trim();
  proof = null;
}

export function rememberToken(enabled) {
  if (enabled) localStorage.token = token;
  else localStorage.removeItem("token");
}

export function signOut() {
  if (isTokenRemembered()) rememberToken(false);
  sessionStorage.removeItem("token");
  token = "";
}

/** Signs out every tab of this browser, and deletes their drafts. */
export function signOutEverywhere() {
  rememberToken(false);
  localStorage.signOutId = generateKey();
  location.reload();
}

const encodeHex = (bytes) => [...new Uint8Array(bytes)].map((byte) => byte.toString(16).padStart(2, "0")).join("");
export const generateKey = () => encodeHex(crypto.getRandomValues(new Uint8Array(16)));

/** Requires the server to prove that it knows the token before the token is sent to it. */
async function verifyServer() {
  if (!crypto.subtle) return; // plain HTTP to another machine, where the link itself has to be trusted
  const bytes = (text) => new TextEncoder().encode(text);
  const nonce = generateKey();
  const key = await crypto.subtle.importKey("raw", bytes(token), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  const response = await fetch(`dashboard/proof?nonce=${nonce}`, { signal: AbortSignal.timeout(30_000) });
  if (!response.ok) throw new Error(response.statusText);
  if ((await response.text()) !== encodeHex(await crypto.subtle.sign("HMAC", key, bytes(`dashboard ${nonce}`)))) {
    throw new UnauthorizedError();
  }
}

async function sendRequest(path, options, readBody = (response) => response.json()) {
  if (!/^[ -~]+$/.test(token)) throw new UnauthorizedError();
  // Another process may take the port between two requests, so only concurrent requests share a proof.
  await (proof ??= verifyServer().finally(() => (proof = null)));
  const headers = { Authorization: `Bearer ${token}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(45_000), ...options });
  if (response.status === 401) throw new UnauthorizedError();
  if (!response.ok) throw new RequestError((await response.json()).error, response.status);
  return readBody(response);
}

export const fetchQuery = (name, query = {}) => sendRequest(`${name}?${new URLSearchParams(query)}`);
export const fetchFile = (name, query) => sendRequest(`${name}?${new URLSearchParams(query)}`, {}, (response) => response.blob());
export const postAction = (name, body) => sendRequest(name, { method: "POST", body: JSON.stringify(body) });
