// The panel of the items that block an item.

import { h } from "./dom.js";
import { renderActionButton, renderBadge, renderItemBadge, renderItemLink, renderMessage, renderPanel } from "./parts.js";

const BADGES = { open: ["Open", "idle"], closed: ["Closed", "idle"], missing: ["Missing", "bad"], unreadable: ["Unreadable", "bad"] };

export function renderBlockersPanel({ item, blocked_by }) {
  const renderRow = ({ id, name, status, item: blocker, read_error, is_removable }) => {
    const note = read_error ?? (status === "missing" ? "The board has no item with this id." : "");
    const confirmation = `Remove ${name} from the blockers of ${item.name}? An agent may then start on it.`;
    const label = ["Remove", h("span.visually-hidden", ` the blocker ${name}`)];
    const remove = is_removable && renderActionButton(label, "unblock", { item: item.key, version: item.version, blocker: id }, { confirmation });
    return h(
      "li.line",
      { key: id },
      h("span", blocker ? renderItemLink(blocker) : h("span.id", name), note && h("span.muted", " · ", renderMessage(note))),
      h("span.controls", blocker ? renderItemBadge(blocker) : renderBadge(...BADGES[status]), remove),
    );
  };
  return blocked_by.length > 0 && renderPanel("Blocked by", null, h("ul.list.blockers", blocked_by.map(renderRow)));
}
