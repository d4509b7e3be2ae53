//! The page of `report --function`.

use super::{Page, Tone, amount, percent};
use crate::names::file_name;
use crate::summary::shortened;
use crate::{FunctionDetail, Neighbour};

const ROWS: usize = 15;

impl Page {
    pub(super) fn function(&mut self, detail: &FunctionDetail) {
        let unit = detail.weight.unit();
        let figure = |value| format!("{} ({})", amount(unit, value), percent(value, detail.all));
        self.heading(&match &detail.functions[..] {
            [only] => format!("Function {}", shortened(only)),
            several => format!("{} functions of this name, together", several.len()),
        });
        for label in detail
            .functions
            .iter()
            .take(ROWS)
            .filter(|_| detail.functions.len() > 1)
        {
            self.line(1, Tone::Faint, &shortened(label));
        }
        let (title, total, own) = (
            detail.weight.title(),
            figure(detail.total),
            figure(detail.own),
        );
        self.line(
            1,
            Tone::Plain,
            &format!("{title}: total {total}, self {own}"),
        );

        for (heading, neighbours) in [("Called by", &detail.callers), ("Calls", &detail.callees)] {
            if neighbours.is_empty() {
                continue;
            }
            let row = |it: &Neighbour| {
                (
                    Tone::Plain,
                    [
                        amount(unit, it.total),
                        percent(it.total, detail.total),
                        it.function.to_string(),
                    ],
                )
            };
            self.heading(heading);
            self.table(
                ["total", "share", "function"],
                neighbours.iter().take(ROWS).map(row),
            );
            self.more(neighbours.len(), ROWS);
        }
        self.heading("Hottest lines");
        let rows = detail.lines.iter().take(ROWS).map(|it| {
            let place = match it.line {
                0 => it.file.to_string(),
                line => format!("{}:{line}", file_name(&it.file)),
            };
            (
                Tone::Plain,
                [
                    amount(unit, it.own),
                    amount(unit, it.total),
                    percent(it.total, detail.total),
                    place,
                ],
            )
        });
        self.table(["self", "total", "share", "line"], rows);
        self.more(detail.lines.len(), ROWS);
    }
}
