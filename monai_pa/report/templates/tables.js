// Sorting and responsive layout of tables.
const compareNames = new Intl.Collator("en", { numeric: true }).compare;

/** Turns each header into a sort button, and returns `sortRows(header, direction)`. Missing values sort last. */
function makeSortable(table, onSort = () => {}) {
  const headers = [...table.tHead.rows[0].cells], body = table.tBodies[0], initialRows = [...body.rows];
  function sortRows(sortHeader, direction) {
    for (const header of headers) header.ariaSort = header !== sortHeader ? null : direction > 0 ? "ascending" : "descending";
    const getSortKey = (cell) => cell?.dataset.sort ?? cell?.firstChild?.textContent.trim().replace(/^N\/A$/, "") ?? "";
    const keyedRows = initialRows.map((row) => [getSortKey(row.cells[sortHeader?.cellIndex]), row]);
    const compareKeys = keyedRows.every(([key]) => !isNaN(key)) ? (a, b) => a - b : compareNames;
    keyedRows.sort(([a], [b]) => (a && b ? direction * compareKeys(a, b) : !a - !b));
    body.replaceChildren(...keyedRows.map(([, row]) => row));
  }
  for (const header of headers.filter((cell) => cell.textContent)) {
    const button = document.createElement("button");
    button.append(...header.childNodes);
    header.append(button);
    button.addEventListener("click", () => {
      const direction = header.ariaSort === "ascending" ? -1 : 1;
      sortRows(header, direction);
      onSort(header, direction);
    });
  }
  return sortRows;
}

/** Gives each visible table that overflows its container the compact layout or, if it still overflows, the stacked one. */
function fitTables() {
  for (const table of [...document.querySelectorAll("table")].filter((element) => element.offsetParent)) {
    const container = table.parentElement;
    const isOverflowing = () => table.offsetWidth > container.clientWidth - 2 * parseFloat(getComputedStyle(container).paddingLeft) + 1;
    table.classList.remove("compact", "stacked");
    if (!isOverflowing()) continue;
    table.classList.add("compact");
    if (!isOverflowing()) continue;
    const titles = [...table.tHead.rows[0].cells].map((header) => header.textContent);
    for (const row of table.tBodies[0].rows) titles.forEach((title, index) => title && row.cells[index]?.setAttribute("data-label", title));
    table.classList.replace("compact", "stacked");
  }
}

addEventListener("resize", fitTables);
addEventListener("beforeprint", () => {
  document.body.style.width = "186mm"; // the width of A4 minus the page margins
  fitTables();
});
addEventListener("afterprint", () => {
  document.body.style.width = "";
  fitTables();
});
