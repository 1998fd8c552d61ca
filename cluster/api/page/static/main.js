// Starts the chat, and keeps the models and the cluster up to date.

import { get } from "./api.js";
import { startChat } from "./chat.js";
import { showCluster, showState } from "./cluster.js";
import { byId, element, setText, update } from "./dom.js";

const POLL_MS = 1000;
const picker = byId("model");
let cards = [];
let listed = null; // The cluster's models when the cards were loaded.

async function loadModels() {
  // Only Anthropic's form of the list says whether a model takes images.
  cards = (await get("v1/models", { "anthropic-version": "2023-06-01" })).data;
  const chosen = picker.value;
  update(picker, cards.map(({ id }) => element("option", { value: id }, id)));
  if (cards.some(({ id }) => id === chosen)) picker.value = chosen;
  offerImages();
}

function offerImages() {
  byId("attach").hidden = !cards.find(({ id }) => id === picker.value)?.capabilities.image_input.supported;
}

async function poll() {
  try {
    const cluster = await get("v1/cluster");
    const names = JSON.stringify(cluster.models.map((model) => [model.names, model.state]));
    if (names !== listed) await loadModels();
    listed = names;
    showCluster(cluster);
    setText(byId("offline"), "");
  } catch (error) {
    showState("offline");
    byId("groups").replaceChildren();
    setText(byId("offline"), error.message);
  }
  setTimeout(() => requestAnimationFrame(poll), POLL_MS); // A hidden tab gets no frames, so it does not poll.
}

window.onfocus = () => (listed = null); // Adapters may have been loaded meanwhile.
picker.onchange = offerImages;
byId("show-cluster").onclick = ({ target }) => {
  target.setAttribute("aria-pressed", document.body.classList.toggle("showing-cluster"));
};
startChat();
poll();
