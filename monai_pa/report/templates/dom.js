// Construction of DOM elements. User-supplied text only becomes text nodes and attribute values, never markup.
const getElement = (id) => document.getElementById(id);
const createHtml = (tag, ...content) => populateElement(document.createElement(tag), ...content);
const createSvg = (tag, ...content) => populateElement(document.createElementNS("http://www.w3.org/2000/svg", tag), ...content);
const createSwatch = (colour) => createHtml("span", { class: "swatch", style: `--colour:${colour}` });
const createNote = (text) => createHtml("p", { class: "note" }, text);
const createWarning = (text) => createHtml("p", { class: "warning" }, text);

/** Function-valued attributes become event listeners. Falsy children are skipped. */
function populateElement(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

/** Fills `select` from [value, text] pairs. Selects and returns `preferredValue` if it is an option, else the first value. */
function setOptions(select, options, preferredValue) {
  select.replaceChildren(...options.map(([value, text]) => createHtml("option", { value }, text)));
  select.selectedIndex = Math.max(options.findIndex(([value]) => value === preferredValue), 0);
  return select.value;
}

/** A column is [title, renderCell(row), className]. Columns without any value are omitted. */
function createTable(columns, rows, getRowAttributes = () => ({})) {
  const visibleColumns = columns.filter(([, renderCell]) => rows.some((row) => renderCell(row) && renderCell(row) !== "–"));
  const headers = visibleColumns.map(([title, , className = ""]) => createHtml("th", { scope: "col", class: className }, title));
  const createCells = (row) => visibleColumns.map(([, renderCell, className = ""], index) => createHtml(index ? "td" : "th", { class: className }, renderCell(row)));
  const body = createHtml("tbody", {}, rows.map((row) => createHtml("tr", getRowAttributes(row), createCells(row))));
  return createHtml("table", {}, createHtml("thead", {}, createHtml("tr", {}, headers)), body);
}
