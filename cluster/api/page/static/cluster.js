// The view of /v1/cluster.

import { byId, count, element, setText, update } from "./dom.js";

const gigabytes = (bytes) => `${(bytes / 1e9).toFixed(bytes < 1e10 ? 2 : 0)} GB`;
const badge = (state) => element("span", { class: "state", "data-state": state }, state);
const row = (...children) => element("div", { class: "row" }, children);
const note = (text, kind = "muted") => text && element("p", { class: kind }, text);

export function showState(state) {
  setText(byId("state"), state);
  byId("state").dataset.state = state;
}

export function showCluster({ groups, router, caches, dashboard_url }) {
  const ready = groups.filter((group) => group.state === "ready");
  showState(router.draining ? "draining" : ready.length ? "ready" : (groups[0]?.state ?? "idle"));
  byId("dashboard").hidden = !dashboard_url;
  byId("dashboard").href = dashboard_url;
  const queue = note(`${ready.length} of ${groups.length} groups ready · ${count(router.waiting)} waiting for a group`);
  update(byId("groups"), [queue, ...groups.map(groupCard), ...caches.map(cacheCard)]);
}

function groupCard(group) {
  const title = `${group.role === "prefill" ? "Prefill group" : "Group"} ${group.number}`;
  const counts = ["running", "waiting", "restarts"].map((name) =>
    element("div", {}, element("dt", {}, name), element("dd", { class: name }, count(group[name]))),
  );
  const { cache_tokens_in_use: used, cache_tokens_total: total } = group;
  return element(
    "section",
    { class: "group" },
    row(element("h3", {}, title), badge(group.state)),
    note([group.model, group.kernels, group.dtype].filter(Boolean).join(" · ")),
    element("dl", {}, counts),
    total && gauge("KV cache", `${count(used)} of ${count(total)} tokens`, used / total),
    element("ul", {}, group.ranks.map(rankItem)),
    note(group.error, "error"),
    note(group.advice),
  );
}

function rankItem({ rank, node, pid, stage, downloaded_bytes, loaded }) {
  return element(
    "li",
    { class: "rank" },
    row(element("span", {}, `Rank ${rank} `, element("small", {}, `${node} · pid ${pid}`)), badge(stage)),
    stage === "downloading" && note(`${gigabytes(downloaded_bytes)} downloaded`),
    stage === "loading" && gauge("Weights", `${Math.floor(100 * loaded)}%`, loaded),
  );
}

function cacheCard({ node, held_bytes, size_bytes }) {
  const use = `${gigabytes(held_bytes)} of ${gigabytes(size_bytes)}`;
  return element("section", {}, element("h3", {}, "Host cache"), gauge(node, use, held_bytes / (size_bytes || 1)));
}

function gauge(name, text, value) {
  const bar = element("progress", { value, "aria-label": name });
  return element("div", { class: "gauge" }, row(element("span", {}, name), element("small", {}, text)), bar);
}
