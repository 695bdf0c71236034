// Video players. If the browser cannot play a file, its poster remains, and the notice after it says so.

function checkPlayer(player) {
  if (!player.matches(".cbir-player")) return;
  // With an unsupported video codec, a browser may play the sound alone, and raise no error.
  if (player.error || (player.readyState && !player.videoWidth)) player.nextElementSibling.hidden = false;
}

for (const eventType of ["error", "loadedmetadata"])
  document.addEventListener(eventType, ({ target }) => checkPlayer(target), { capture: true });
document.querySelectorAll(".cbir-player").forEach(checkPlayer);
