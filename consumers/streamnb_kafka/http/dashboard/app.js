"use strict";
// Trait values and categories are untrusted input, so they are only inserted as text nodes.
const RANKING_SIZE = 6, HEATMAP_ROW_COUNT = 30, HEATMAP_COLUMN_COUNT = 24, SUGGESTION_COUNT = 30;
const RATE_SAMPLE_COUNT = 60, REFRESH_INTERVAL_MS = 1000;
// The pause is at least this multiple of a refresh, which reads every row of a large factor.
const MIN_PAUSE_RATIO = 10, MAX_PAUSE_MS = 10_000;
const getElement = (id) => document.getElementById(id);
const formatInteger = (number) => Math.round(number).toLocaleString("en-US");
const formatPercent = (share) => `${(100 * share).toFixed(1)}%`;
const eventRates = [];
let previousSample = null, renderedFactorsJson = "";

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Sends a POST if there is a `query`. An error response rejects with an Error that has `status`.
async function fetchJson(path, query) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    method: query ? "POST" : "GET",
    body: query && JSON.stringify(query),
    headers: { "content-type": "application/json", ...(token && { authorization: `Bearer ${token}` }) },
  });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

function fetchFactor(traits, options) {
  return fetchJson(`v1/factors/${traits.map(encodeURIComponent).join(",")}?${new URLSearchParams(options)}`);
}

// Returns a function that calls `sendRequest`, and discards a response that arrives after a newer one.
function createRefresher(sendRequest, onSuccess, onError = () => {}) {
  let lastSentId = 0, lastHandledId = 0;
  return async () => {
    const requestId = ++lastSentId;
    const [callback, result] = await sendRequest().then((body) => [onSuccess, body], (error) => [onError, error]);
    if (requestId > lastHandledId) callback(result);
    lastHandledId = Math.max(lastHandledId, requestId);
  };
}

function formatAge(timestamp) {
  const seconds = Math.max((Date.now() - Date.parse(timestamp)) / 1000, 0);
  const [unitSeconds, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([minimum]) => seconds >= minimum) ?? [1, "s"];
  return `${Math.floor(seconds / unitSeconds)} ${unit} ago`;
}

function createTraitField(trait, index) {
  const datalist = createElement("datalist", { id: `values-${index}` });
  const input = createElement("input", { type: "search", autocomplete: "off", placeholder: "any" });
  input.dataset.trait = trait;
  input.setAttribute("list", datalist.id);
  const refreshSuggestions = createRefresher(
    () => fetchFactor([trait], { search: input.value, rows: SUGGESTION_COUNT, columns: 0 }),
    (factor) => datalist.replaceChildren(...factor.rows.map((row) => createElement("option", { value: row.values[0] }))),
  );
  input.addEventListener("focus", refreshSuggestions);
  input.addEventListener("input", refreshSuggestions);
  return createElement("label", {}, trait, input, datalist);
}

function renderControls(model) {
  if (JSON.stringify(model.factors) === renderedFactorsJson) return;
  renderedFactorsJson = JSON.stringify(model.factors);
  getElement("traits").replaceChildren(...Object.keys(model.traits).map(createTraitField));
  const factors = [...model.factors, [model.target]];
  getElement("factor").replaceChildren(
    ...factors.map((traits) => createElement("option", { value: JSON.stringify(traits) }, traits.join(" by "))),
  );
}

function renderEventRate(recordCount) {
  const timeMs = performance.now();
  if (previousSample && recordCount >= previousSample.recordCount) {
    eventRates.push((1000 * (recordCount - previousSample.recordCount)) / (timeMs - previousSample.timeMs));
    eventRates.splice(0, eventRates.length - RATE_SAMPLE_COUNT);
    // The sparkline's viewBox is 59 by 20.
    const maxRate = Math.max(...eventRates, 1), xStep = 59 / Math.max(eventRates.length - 1, 1);
    const points = eventRates.map((rate, index) => `${index * xStep},${20 - (20 * rate) / maxRate}`);
    getElement("rate").textContent = formatInteger(eventRates.at(-1));
    getElement("sparkline").setAttribute("points", points.join(" "));
  }
  previousSample = { recordCount, timeMs };
}

function renderList(id, pairs, placeholder) {
  const items = pairs.slice(0, 5).map((pair) => createElement("li", {}, ...pair.map((text) => createElement("span", {}, text))));
  getElement(id).replaceChildren(...(items.length ? items : [createElement("li", { className: "hint" }, placeholder)]));
}

function createTableRow(heading, cells) {
  return createElement("tr", {}, createElement("th", { scope: "row", title: heading }, heading), ...cells);
}

function createHeaderRow(headings) {
  return createElement("tr", {}, ...headings.map((text) => createElement("th", { scope: "col", title: text }, text)));
}

function renderQuality(quality) {
  const scorers = Object.entries(quality?.scorers ?? {}).filter(([, metrics]) => metrics.scored);
  const rows = scorers.map(([name, { log_loss, hit_at_1, hit_at_5 }]) =>
    createTableRow(name, [log_loss.toFixed(3), formatPercent(hit_at_1), formatPercent(hit_at_5)].map((text) => createElement("td", {}, text))));
  getElement("quality").replaceChildren(...(rows.length ? [createHeaderRow(["scorer", "log loss", "hit@1", "hit@5"]), ...rows] : []));
  const incompleteTraits = Object.entries(quality?.known ?? {}).filter(([, share]) => share < 0.99).sort((a, b) => a[1] - b[1]);
  const summary = incompleteTraits.slice(0, 5).map(([trait, share]) => `${trait} ${formatPercent(1 - share)}`).join(", ");
  getElement("missing-traits").textContent = !rows.length ? "Waiting for orders." : summary ? `Missing in recent orders: ${summary}` : "Recent orders have every trait.";
}

function renderModel(model) {
  renderControls(model);
  renderEventRate(model.records_read);
  renderQuality(model.quality);
  getElement("model-summary").textContent = `Predicts ${model.target}, among ${formatInteger(model.categories)}, from ${Object.keys(model.traits).length} traits`;
  getElement("observations").textContent = formatInteger(model.observations);
  getElement("lag").textContent = formatInteger(Object.values(model.lag).reduce((sum, lag) => sum + lag, 0));
  getElement("snapshot-age").textContent = model.snapshots.length ? formatAge(model.snapshots[0]) : "none";
  getElement("rejection-count").textContent = formatInteger(model.tallies.refused);
  renderList("snapshots", model.snapshots.map((time) => [`${time.slice(0, 19).replace("T", " ")} UTC`, formatAge(time)]), "None yet.");
  renderList("rejections", model.refusals.map((event) => [event.reason, `${event.source} at ${formatInteger(event.offset)}`]), "None since this server started.");
  renderStatus(model.stale ? "Stale" : model.generation === null ? "Pinned" : "Live", model.problems.join(" "));
}

// Both elements are ARIA live regions, so unchanged text is not assigned again.
function renderStatus(status, errorText) {
  const statusElement = getElement("status"), errorElement = getElement("errors");
  if (statusElement.textContent !== status) statusElement.textContent = status;
  statusElement.className = ["Live", "Pinned"].includes(status) ? "live" : "";
  if (errorElement.textContent !== errorText) errorElement.textContent = errorText;
  errorElement.hidden = !errorText;
}

function createReason({ traits, effect, count, total }, unit) {
  const label = Object.values(traits).join(" + ") || "trend";
  const title = `${Object.keys(traits).join(" by ") || "all shoppers"}: ${formatInteger(count)} of ${formatInteger(total)} ${unit}`;
  const multiplier = createElement("span", { className: effect < 0 ? "negative" : "positive" }, `×${Math.exp(effect).toFixed(2)}`);
  return createElement("span", { title }, `${label} `, multiplier);
}

function createRankingRow() {
  const createSpan = (className, ...children) => createElement("span", { className }, ...children);
  return createElement("li", {}, createSpan("name"), createSpan("track", createSpan("bar")), ...["probability", "lift", "reasons"].map((name) => createSpan(name)));
}

function renderRanking({ scores, unseen, notes, scorer }) {
  const meaning = scorer === "basket" ? "The chance that this shopper's next order contains each category" : "Each category's expected share of this shopper's lines";
  const list = getElement("ranking"), maxProbability = Math.max(...scores.map((score) => score.probability));
  const unseenNote = unseen.length ? `Ignored, because the value is unseen: ${unseen.join(", ")}.` : "";
  getElement("ranking-note").textContent = notes[0] ?? (unseenNote || `${meaning}, and why.`);
  while (list.children.length > scores.length) list.lastChild.remove();
  scores.forEach((score, index) => {
    // Rows are reused, so that the CSS transition animates their bars.
    const [name, track, probability, lift, reasons] = (list.children[index] ?? list.appendChild(createRankingRow())).children;
    name.textContent = score.category;
    track.firstChild.style.width = formatPercent(score.probability / maxProbability);
    probability.textContent = formatPercent(score.probability);
    lift.textContent = `lift ${score.lift.toFixed(2)}`;
    reasons.replaceChildren(...score.reasons.filter((reason) => Math.abs(reason.effect) >= 0.01).slice(0, 4).map((reason) => createReason(reason, scorer === "basket" ? "orders" : "lines")));
  });
}

function fetchRanking() {
  const filledInputs = [...getElement("traits").querySelectorAll("input")].filter((input) => input.value.trim());
  const traits = Object.fromEntries(filledInputs.map((input) => [input.dataset.trait, input.value]));
  return fetchJson("v1/score", { traits, top: RANKING_SIZE, scorer: getElement("scorer").value || null, rank_by: getElement("rank-by").value, explain: true });
}

function createHeatmapCell(count, total, overallShare) {
  const log2Lift = Math.log2(count / total / overallShare), intensity = Math.min(Math.abs(log2Lift) / 2, 1);
  const cell = createElement("td", { title: `${formatInteger(count)} of ${formatInteger(total)} lines` }, formatPercent(count / total));
  cell.style.background = `rgb(var(--${log2Lift < 0 ? "negative" : "positive"}-rgb) / ${count ? 0.04 + 0.76 * intensity : 0})`;
  return cell;
}

function renderHeatmap({ traits, categories, shares, rows }) {
  getElement("heatmap").replaceChildren(
    createHeaderRow([traits.join(" by ") || "shoppers", ...categories]),
    ...rows.map(({ values, total, counts }) =>
      createTableRow(values.join(", ") || "all", counts.map((count, column) => createHeatmapCell(count, total, shares[column])))),
  );
  const isTruncated = rows.length === HEATMAP_ROW_COUNT || categories.length === HEATMAP_COLUMN_COUNT;
  getElement("factor-note").textContent = !rows.length ? "No value matches." : isTruncated ? "Only the best sellers and some values are shown." : "";
}

const refreshRanking = createRefresher(fetchRanking, renderRanking, (error) => error.status && renderRanking({ scores: [], unseen: [], notes: [error.message] }));
const refreshHeatmap = createRefresher(
  () => fetchFactor(JSON.parse(getElement("factor").value), { search: getElement("factor-search").value, rows: HEATMAP_ROW_COUNT, columns: HEATMAP_COLUMN_COUNT }),
  renderHeatmap,
);

async function refreshPage() {
  try {
    renderModel(await fetchJson("v1/model"));
    getElement("main").hidden = false;
    getElement("sign-in").hidden = true;
    await Promise.all([refreshRanking(), refreshHeatmap()]);
  } catch (error) {
    const isUnauthorized = [401, 403].includes(error.status);
    getElement("sign-in").hidden = !isUnauthorized;
    getElement("main").hidden ||= isUnauthorized;
    const errorText = error.status ? error.message : "The server is unreachable. Retrying.";
    renderStatus(isUnauthorized ? "Locked" : error.status ? "Waiting" : "Offline", isUnauthorized && !sessionStorage.getItem("token") ? "" : errorText);
  }
}

getElement("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", getElement("token").value.trim());
  refreshPage();
});
getElement("traits").addEventListener("submit", (event) => event.preventDefault());
for (const id of ["traits", "scorer", "rank-by"]) getElement(id).addEventListener("input", refreshRanking);
for (const id of ["factor", "factor-search"]) getElement(id).addEventListener("input", refreshHeatmap);

(async function pollServer() {
  const startTime = performance.now();
  if (!document.hidden) await refreshPage();
  const pause = Math.min(MIN_PAUSE_RATIO * (performance.now() - startTime), MAX_PAUSE_MS);
  setTimeout(pollServer, Math.max(REFRESH_INTERVAL_MS, pause));
})();
