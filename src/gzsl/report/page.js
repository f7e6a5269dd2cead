// The class table. Only MAX_ROWS rows are rendered, so that a page of 10,000 classes loads quickly.
const MAX_ROWS = 200;
const MAX_SOURCE_CLASSES = 5;
const data = JSON.parse(document.getElementById("data").textContent);
const table = document.getElementById("classes");
const headerCells = [...table.tHead.rows[0].cells];
const searchInput = document.getElementById("search");
const collator = new Intl.Collator(undefined, { numeric: true });

// The array layout is that of `_build_class_rows` in sections.py.
const outcomes = data.classes.map(
  ([name, unseen, trainingCount, hasTestImages, evaluatedCount, correctCount, confusions, errors]) => ({
    name, trainingCount, hasTestImages, evaluatedCount, correctCount, confusions, errors,
    kind: unseen ? "unseen" : "seen",
    accuracy: evaluatedCount ? 100 * correctCount / evaluatedCount : NaN,
    testCount: hasTestImages ? evaluatedCount : 0,
    sources: [], // [outcome, count] of the classes that are misclassified as this one
  }));
for (const outcome of outcomes) {
  outcome.topConfusion = outcome.confusions.length ? outcomes[outcome.confusions[0][0]].name : "";
  for (const [index, count] of outcome.confusions) outcomes[index].sources.push([outcome, count]);
}
const sortedOutcomes = [...outcomes];

function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

function createFigure(path, caption) {
  const children = [createElement("figcaption", "", caption, createElement("small", "", path))];
  const src = data.thumbnails[path];
  if (src) children.unshift(Object.assign(new Image(), { src, alt: path }));
  return createElement("figure", "", ...children);
}

function formatCounts(pairs) {
  return pairs.map(([outcome, count]) => `${outcome.name} (${count})`).join(", ");
}

function createErrorRow(outcome) {
  const { correctCount, evaluatedCount, confusions, sources } = outcome;
  const imageKind = outcome.hasTestImages ? "test images" : "training images, each left out";
  const sentences = [evaluatedCount ? `${correctCount} of ${evaluatedCount} ${imageKind} are right.` : "It has no images."];
  if (confusions.length) {
    sentences.push(`Most often taken for ${formatCounts(confusions.map(([index, count]) => [outcomes[index], count]))}.`);
  }
  if (sources.length) {
    sentences.push(`Takes images of ${formatCounts(sources.toSorted((a, b) => b[1] - a[1]).slice(0, MAX_SOURCE_CLASSES))}.`);
  }
  const figures = outcome.errors.map(([path, index]) => createFigure(path, `→ ${outcomes[index].name}`));
  const cell = createElement("td", "text", createElement("p", "", sentences.join(" ")), createElement("div", "pictures", ...figures));
  cell.colSpan = headerCells.length;
  return createElement("tr", "errors", cell);
}

function createClassRow(outcome) {
  const button = createElement("button", "", outcome.name);
  const accuracy = outcome.evaluatedCount ? outcome.accuracy.toFixed(1) : "–";
  const row = createElement("tr", "",
    createElement("td", "text name", button),
    createElement("td", "text", outcome.kind),
    createElement("td", outcome.hasTestImages ? "" : "left-out", accuracy),
    createElement("td", "", outcome.testCount),
    createElement("td", "", outcome.trainingCount),
    createElement("td", "text name", outcome.topConfusion));
  button.ariaExpanded = false;
  row.addEventListener("click", () => {
    const isExpanded = button.ariaExpanded === "true";
    if (isExpanded) row.nextSibling.remove(); else row.after(createErrorRow(outcome));
    button.ariaExpanded = !isExpanded;
  });
  return row;
}

function renderTable() {
  const query = searchInput.value.toLowerCase();
  const matches = sortedOutcomes.filter(outcome => outcome.name.toLowerCase().includes(query));
  table.tBodies[0].replaceChildren(...matches.slice(0, MAX_ROWS).map(createClassRow));
  const hiddenCount = matches.length - MAX_ROWS;
  document.getElementById("hidden-count").textContent = hiddenCount > 0 ? `${hiddenCount} more: search, or sort.` : "";
}

for (const headerCell of headerCells) headerCell.addEventListener("click", () => {
  const sign = headerCell.ariaSort === "ascending" ? -1 : 1;
  const key = headerCell.dataset.key;
  sortedOutcomes.sort(headerCell.classList.contains("text")
    ? (a, b) => sign * collator.compare(a[key], b[key])
    : (a, b) => isNaN(a[key]) - isNaN(b[key]) || sign * (a[key] - b[key]));
  for (const cell of headerCells) cell.ariaSort = null;
  headerCell.ariaSort = sign > 0 ? "ascending" : "descending";
  renderTable();
});
searchInput.addEventListener("input", renderTable);
renderTable();
for (const image of document.querySelectorAll("img[data-path]")) image.src = data.thumbnails[image.dataset.path];
