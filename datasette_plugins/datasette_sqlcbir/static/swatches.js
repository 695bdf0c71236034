// Preset colours for the colour search and the sketch: typical photo colours rather than pure primaries.

const SWATCHES = {
  Red: "#c62828",
  Orange: "#ef7d1a",
  Yellow: "#f2cf2b",
  "Light green": "#8db84a",
  Green: "#35702f",
  Turquoise: "#2aa7a8",
  "Sky blue": "#7db4e6",
  Blue: "#2455b0",
  Purple: "#7a45a8",
  Pink: "#ea7fb0",
  Sand: "#d9bc8c",
  Brown: "#7a5232",
  White: "#f7f7f5",
  "Light grey": "#b5b8ba",
  "Dark grey": "#55585c",
  Black: "#101010",
};

/** Add a button for each preset to `container`. A click calls `onSelect` with the colour as "#rrggbb". */
export function addSwatches(container, onSelect) {
  for (const [name, color] of Object.entries(SWATCHES)) {
    const button = document.createElement("button");
    Object.assign(button, { type: "button", title: name, ariaLabel: name, onclick: () => onSelect(color) });
    button.style.background = color;
    container.append(button);
  }
}
