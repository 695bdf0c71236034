// The controls of the `weights` parameter: the colour/structure balance slider, the presets and the channel sliders.

import * as state from "./state.js";

const panel = document.getElementById("cbir-weights");
const channels = JSON.parse(panel.dataset.channels);
const balanceSlider = document.getElementById("cbir-balance");
const sliders = [...panel.querySelectorAll("[data-channel]")];
const optionalSliders = sliders.filter((slider) => !channels.some(({ name }) => name === slider.dataset.channel));
const presets = [...panel.querySelectorAll("[data-weights]")];

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
/** Return the weight of each built-in channel for `colorWeight` in [0, 1]. */
const computeChannelWeights = (colorWeight) =>
  Object.fromEntries(
    channels.map(({ name, weight_fraction: fraction, is_color_sensitive: usesColor }) => [
      name,
      fraction * (usesColor ? colorWeight : 1 - colorWeight),
    ]),
  );

const getCurrentWeights = () =>
  state.parsedSearch.channelWeights ?? computeChannelWeights(Number(panel.dataset.default));

/**
 * Return the change to `weights` for clearing the text. A leftover `text` weight would need a model to compare images.
 */
export function getWeightsWithoutText() {
  const { text, ...otherWeights } = getCurrentWeights();
  return state.getParameter("text") && state.parsedSearch.hasTextWeight
    ? { weights: formatWeights(scaleWeights(otherWeights, 100)) }
    : {};
}

/**
 * Format `percentages`, an object by channel name, as "name=weight,...". Zero weights are omitted, except that of a
 * text query.
 */
function formatWeights(percentages) {
  const rounded = Object.entries(percentages).map(([name, weight]) => [name, Number(weight.toFixed(1))]);
  const includedEntries = rounded.filter(
    ([name, weight]) => weight > 0 || (name === "text" && state.getParameter("text")),
  );
  return includedEntries.map((entry) => entry.join("=")).join(",");
}

const readSliders = (selectedSliders) =>
  Object.fromEntries(selectedSliders.map((slider) => [slider.dataset.channel, Number(slider.value)]));

/** Return `weights` scaled so that they sum to `total`. */
function scaleWeights(weights, total) {
  const factor = total / (sum(Object.values(weights)) || 1);
  return Object.fromEntries(Object.entries(weights).map(([name, weight]) => [name, weight * factor]));
}

/**
 * Return the change to `weights` for a channel's `slider`. The other channels share the remainder in their current
 * proportions. If they are all zero, the built-in ones share it.
 */
function getSliderChanges(slider) {
  const omitChannel = ({ [slider.dataset.channel]: _, ...otherWeights }) => otherWeights;
  const balance = Number(optionalSliders.includes(slider) ? balanceSlider.value : panel.dataset.default);
  const otherWeights = [getCurrentWeights(), computeChannelWeights(balance)]
    .map(omitChannel)
    .find((weights) => sum(Object.values(weights)));
  return { weights: formatWeights({ ...readSliders([slider]), ...scaleWeights(otherWeights, 100 - slider.value) }) };
}

/**
 * Return the current weights of the colour channels (`usesColor`) or the structure channels, scaled to sum to `total`.
 */
function scaleChannelGroup(usesColor, total) {
  const selectGroup = (weights) =>
    Object.fromEntries(
      channels.filter((channel) => channel.is_color_sensitive === usesColor).map(({ name }) => [name, weights[name]]),
    );
  const groupWeights = selectGroup(getCurrentWeights());
  return scaleWeights(sum(Object.values(groupWeights)) ? groupWeights : selectGroup(computeChannelWeights(0.5)), total);
}

/** Return the change to `weights` for the balance slider. */
function getBalanceChanges() {
  if (!state.acceptsOption("named_weights") || !(state.parsedSearch.hasNamedWeights || state.getParameter("text")))
    return { weights: balanceSlider.value };
  const optionalWeights = readSliders(optionalSliders);
  let optionalTotal = sum(Object.values(optionalWeights));
  // If the optional channels had all the weight, the balance slider would have no effect.
  if (optionalTotal >= 99) optionalTotal = 75;
  const [colorWeights, structureWeights] = [
    scaleChannelGroup(true, (100 - optionalTotal) * balanceSlider.value),
    scaleChannelGroup(false, (100 - optionalTotal) * (1 - balanceSlider.value)),
  ];
  return {
    weights: formatWeights({ ...scaleWeights(optionalWeights, optionalTotal), ...colorWeights, ...structureWeights }),
  };
}

function renderWeights(control) {
  const weights = getCurrentWeights();
  const builtInTotal = sum(channels.map(({ name }) => weights[name] ?? 0));
  const colorTotal = sum(channels.map(({ name, is_color_sensitive: usesColor }) => (usesColor ? (weights[name] ?? 0) : 0)));
  if (control !== balanceSlider && builtInTotal) balanceSlider.value = colorTotal / builtInTotal;
  balanceSlider.ariaValueText = `${Math.round(100 * balanceSlider.value)}% colour`;
  for (const slider of sliders) {
    const percentage = Math.round(100 * (weights[slider.dataset.channel] ?? 0));
    if (slider !== control) slider.value = percentage;
    slider.nextElementSibling.value = `${percentage}%`;
  }
  presets.forEach((preset) => (preset.ariaPressed = preset.dataset.weights === state.getParameter("weights")));
  const hasTextAndColor = state.getParameter("text") && (state.getParameter("color") || state.getParameter("sketch"));
  panel.classList.toggle("cbir-text-only", !state.hasExample());
  panel.hidden = !(state.hasExample() || hasTextAndColor) || !state.acceptsOption("weights");
}

export function setUpWeights() {
  state.bindControl(balanceSlider, getBalanceChanges);
  for (const slider of sliders) state.bindControl(slider, () => getSliderChanges(slider));
  for (const preset of presets) {
    preset.addEventListener("click", () => state.commitChanges({ weights: preset.dataset.weights }));
  }
  state.subscribe(renderWeights);
}
