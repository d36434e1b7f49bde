// The URL fragment holds the user id and the selected time, so links and the history work.

/** Returns the fragment's `user` and `at`. Each is null if it is absent or empty. */
export function getRoute() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  return { user: parameters.get("user") || null, at: parameters.get("at") || null };
}

export function formatRoute({ user, at = null }) {
  return `#${new URLSearchParams(at ? { user, at } : { user })}`;
}

/** Stores the time `at`, or null for now, without a new history entry or a "hashchange" event. */
export function saveRouteTime(at) {
  history.replaceState(null, "", formatRoute({ ...getRoute(), at }));
}
