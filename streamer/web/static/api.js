// The HTTP API client. It dispatches two events on the window: "unauthorized" for a missing or
// insufficient key, and "disconnected" for a network error.

const REQUEST_TIMEOUT_MS = 35_000; // longer than the server's own timeout, whose error is preferable

export const getApiKey = () => sessionStorage.getItem("key");
export const setApiKey = (apiKey) => sessionStorage.setItem("key", apiKey);

/** Returns whether browsers remove `id` from a URL path, even if it is percent-encoded. */
export const isDotSegment = (id) => id === "." || id === "..";
export const getUserPath = (user) => `users/${encodeURIComponent(user)}`;

/** Sends a GET request and returns its JSON body. Null and undefined parameters are omitted. */
export function getJson(path, parameters = {}, signal = null) {
  const entries = Object.entries(parameters).filter(([, value]) => value != null);
  return sendRequest(`${path}?${new URLSearchParams(entries)}`, { signal });
}

/** Sends `body` as JSON in a POST request, and returns the response's JSON body. */
export function postJson(path, body) {
  const headers = { "Content-Type": "application/json" };
  return sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) });
}

/**
 * Sends a request, with the options of `fetch` and `timeoutMs`, and returns its JSON body.
 * A thrown error has the property `status` if the server responded.
 */
export async function sendRequest(
  url,
  { headers = {}, signal = null, timeoutMs = REQUEST_TIMEOUT_MS, ...options },
) {
  const apiKey = getApiKey();
  if (apiKey) headers.Authorization = `Bearer ${apiKey}`;
  const timeoutSignal = AbortSignal.timeout(timeoutMs);
  let response;
  let body;
  try {
    const anySignal = AbortSignal.any([timeoutSignal, signal].filter(Boolean));
    response = await fetch(url, { headers, signal: anySignal, ...options });
    body = await (response.ok ? response.json() : response.json().catch(() => ({})));
  } catch (error) {
    if (signal?.aborted) throw error;
    if (timeoutSignal.aborted) {
      throw new Error(`the server did not respond within ${timeoutMs / 1000} s`);
    }
    dispatchEvent(new Event("disconnected"));
    throw new Error("the server cannot be reached: check that it is still running");
  }
  if (response.ok) return body;
  const { status } = response;
  if (status === 401 || (status === 403 && apiKey)) dispatchEvent(new Event("unauthorized"));
  throw Object.assign(new Error(body.error ?? `the server answered ${status}`), { status });
}

/**
 * Wraps `load(signal, ...parameters)` so that each call aborts the previous one, and a stale
 * response is never rendered. `onError` receives the errors of calls that were not aborted.
 */
export function createLoader(load, onError) {
  let controller;
  return async (...parameters) => {
    controller?.abort();
    controller = new AbortController();
    const { signal } = controller;
    try {
      await load(signal, ...parameters);
    } catch (error) {
      if (!signal.aborted) onError(error);
    }
  };
}
