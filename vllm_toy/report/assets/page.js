// What all pages share. Users' text is added as text nodes, never as markup.
const SVG_TAGS = ["svg", "rect", "line", "text", "title"];

function make(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// In the text that stands directly in `elements`, turns each match of `pattern` into an element.
function wrapMatches(elements, pattern, wrap) {
  for (const element of elements) {
    for (const node of [...element.childNodes]) {
      if (node.nodeType !== Node.TEXT_NODE) continue;
      const pieces = node.data.split(pattern);
      node.replaceWith(...pieces.map((piece, index) => (index % 2 ? wrap(piece) : piece)));
    }
  }
}

// Makes the word "budget" open its definition, and keeps 1.7e-05 from breaking at its sign.
function annotate(root) {
  const term = (word) => make("button", { class: "term", popovertarget: "budget", tabindex: -1 }, word);
  const number = (digits) => make("span", { class: "number" }, digits);
  wrapMatches(root.querySelectorAll("main :is(p, li, .key)"), /\b(budget)\b/, term);
  wrapMatches(root.querySelectorAll("h1, small, p, li, dd"), /\b(\d[\d.]*e[-+]\d+)\b/, number);
}

// Scrolls only if the top of `element` is off the screen, or too low to read on from.
function reveal(element) {
  const { top, bottom } = element.getBoundingClientRect();
  if (top < -1 || (bottom > innerHeight && top > innerHeight * 0.4)) {
    element.scrollIntoView({ block: bottom - top > innerHeight ? "start" : "nearest" });
  }
}

// Lets a pointer or the keys choose one of `rows` of cells. Returns a function that chooses.
function selectable(rows, show, panel) {
  const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [0, -Infinity], End: [0, Infinity] };
  const at = (items, index) => items[Math.max(0, Math.min(index, items.length - 1))];
  let selected = rows[0][0];
  selected.tabIndex = 0;

  function select(cell) {
    selected.removeAttribute("aria-selected");
    selected.tabIndex = -1;
    selected = cell;
    cell.setAttribute("aria-selected", true);
    cell.tabIndex = 0;
    show(cell);
  }

  rows.forEach((cells, row) => cells.forEach((cell, column) => {
    cell.onclick = () => {
      select(cell);
      cell.focus({ preventScroll: true });
      reveal(panel);
    };
    cell.onkeydown = (event) => {
      if (event.key === "Enter") cell.click();
      if (!(event.key in MOVES)) return;
      event.preventDefault();
      const [down, right] = MOVES[event.key];
      select(at(at(rows, row + down), column + right));
      selected.focus();
    };
  }));
  return select;
}

async function copy(button) {
  const code = button.parentNode.querySelector("code");
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // A notebook's frame may have no clipboard.
    getSelection().selectAllChildren(code);
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
  setTimeout(() => { button.textContent = "Copy"; }, 2000);
}

addEventListener("click", ({ target }) => target.matches("button.copy") && copy(target));
annotate(document.body);
