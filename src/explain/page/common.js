
"use strict";
// What both views use.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// Strings among the children become text nodes, so the data is never read as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

// Words that must stay on one line.
const unbroken = (...children) => element("span", "unbroken", ...children);
function percent(share) {
  if (share === 0 || share >= 0.00095) return `${(Math.round(share * 1000) / 10).toFixed(1)}%`;
  return share < 0.00005 ? "<0.01%" : `${(share * 100).toFixed(2)}%`;
}
const count = (number) => number.toLocaleString("en-US");
const clamp = (index, list) => Math.max(0, Math.min(list.length - 1, index));
