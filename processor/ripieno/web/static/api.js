// HTTP client for the API. The token is sent in a header, never in a URL or a cookie, so that it does not
// appear in access logs and cross-site requests cannot use it.

const TOKEN_STORAGE_KEY = "ripieno-token";
const REQUEST_TIMEOUT_MS = 10_000;

/** An error response, with the server's `message` and the HTTP `status`. */
export class HttpError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** Return whether a token is stored for this tab. */
export const hasToken = () => sessionStorage.getItem(TOKEN_STORAGE_KEY) !== null;

/** Store `token` until this tab is closed. */
export const storeToken = (token) => sessionStorage.setItem(TOKEN_STORAGE_KEY, token);

async function sendRequest(path, parameters) {
  const response = await fetch(`${path}?${new URLSearchParams(parameters)}`, {
    headers: hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN_STORAGE_KEY)}` } : {},
    signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS),
  });
  if (!response.ok) throw new HttpError((await response.json()).error, response.status);
  return response;
}

/**
 * GET `path` with the query `parameters`, and return the decoded JSON. Throws `HttpError` on an error status.
 * Paths are relative, so that a proxy can serve the page under a prefix.
 */
export const fetchJson = async (path, parameters = {}) => (await sendRequest(path, parameters)).json();

/** Fetch `path` with the token and open the body as plain text, since a link cannot send the header. */
export async function openAsText(path) {
  const text = await (await sendRequest(path, {})).text();
  location.assign(URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" })));
}
