// Shows only the rows, cards and results that hold every word in the box.
const box = document.getElementById("filter");
const textOf = (element) =>
  (element.cells ? Array.from(element.cells, (cell) => cell.textContent).join(" ") : element.textContent).toLowerCase();
const items = Array.from(document.querySelectorAll("[data-filter]"), (element) => [element, textOf(element)]);
const cases = Array.from(document.querySelectorAll(".case"), (element) => {
  const list = element.querySelector("pre");
  return { element, list, lines: list.textContent.split("\n") };
});

function filter() {
  const words = box.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (text) => words.every((word) => text.includes(word));
  for (const [element, text] of items) element.hidden = !matches(text);
  let count = 0;
  for (const { element, list, lines } of cases) {
    const kept = lines.filter((line) => matches(line.toLowerCase()));
    list.textContent = kept.join("\n");
    element.hidden = kept.length === 0;
    count += kept.length;
  }
  for (const { element } of cases) element.open = words.length > 0 && count <= 500;
  for (const part of document.querySelectorAll("section, .fold")) {
    part.hidden = words.length > 0 && !part.querySelector("[data-filter]:not([hidden]), .case:not([hidden])");
  }
  for (const fold of document.querySelectorAll(".fold")) fold.open = words.length > 0;
  document.getElementById("matches").value = words.length ? `${count} result${count === 1 ? "" : "s"}` : "";
}

box.parentElement.hidden = false;
box.addEventListener("input", filter);
