// Stores the write key from `sqlcbir serve`, and adds it to posted forms. Unlike cookies, localStorage is per port.
// This is not a module, because a module is deferred, and a form could be submitted before it runs.
{
  const NAME = "write_key";

  /** Return `url` with `key` in its query string. */
  const addKey = (url, key) => {
    const result = new URL(url);
    result.searchParams.set(NAME, key);
    return result;
  };

  const newKey = new URLSearchParams(location.hash.slice(1)).get(NAME);
  if (newKey) {
    history.replaceState(null, "", location.pathname + location.search);
    localStorage.setItem(NAME, newKey);
    // After any request with the key, the server refuses this session's writes without it.
    fetch(addKey(document.currentScript.src, newKey), { method: "HEAD", keepalive: true });
  }

  document.addEventListener("submit", ({ target }) => {
    const key = target.matches("#cbir form[method=post]") && localStorage.getItem(NAME);
    if (key) target.action = addKey(target.action, key);
  });
}
