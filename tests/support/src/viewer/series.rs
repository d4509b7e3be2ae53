//! Events that belong to no thread: frames, plots, sections and parameters.

use foldhash::{HashMap, HashSet};
use tracyd_protocol::{FrameMarkKind, Item, KeyedString};

use super::context::Context;
use super::model::{FrameSet, Image, Model, Parameter, Plot, PlotConfig, Section, Span};
use super::payloads::text;
use super::rejection::Checked;

/// Ids of frame sets with this bit belong to vertical sync.
const VSYNC: u64 = 1 << 63;
const FORGIVES_FRAME_ENDS_SINCE: u32 = 66;
/// A plot is formatted as a number, as memory, as a percentage or in watts.
const PLOT_FORMATS: u8 = 4;

/// Checks frames, plots, sections and parameters.
#[derive(Default)]
pub struct Series {
    frame_sets: Namesakes,
    plots: Namesakes,
    frames_with_images: HashSet<usize>,
    last_system_time: i64,
    open_sections: HashMap<u32, usize>,
    /// The two ends of a section may come from different threads, and so in either order.
    early_section_ends: HashMap<u32, i64>,
}

/// Ids whose names turn out equal stand for one series from then on.
#[derive(Default)]
struct Namesakes {
    first_by_name: HashMap<String, u64>,
    merged: HashMap<u64, u64>,
    unnamed: HashSet<u64>,
}

impl Namesakes {
    fn key(&self, id: u64) -> u64 {
        *self.merged.get(&id).unwrap_or(&id)
    }

    /// Returns the earlier id with this name, if any.
    fn name(&mut self, id: u64, name: String) -> Option<u64> {
        self.unnamed.remove(&id);
        let first = *self.first_by_name.entry(name).or_insert(id);
        self.merged.insert(id, first);
        (first != id).then_some(first)
    }
}

impl Series {
    pub fn new(cx: &mut Context) -> Checked<Self> {
        let mut frames = vec![0, cx.time(cx.model.welcome.init_end)?];
        // The viewer draws its last frame at once, and asserts that the latest time is not 0.
        require!(frames[1] != 0, "the welcome's start-up takes no time");
        if let Some(on_demand) = cx.model.on_demand {
            frames.push(cx.time(on_demand.current_time)?);
        }
        require!(frames.is_sorted(), "the stream starts before the program");
        let main = FrameSet {
            name: String::from("Frame").into(),
            continuous: true,
            frames: frames.into_iter().map(Span::open).collect(),
        };
        let mut series = Self::default();
        series.frame_sets.name(0, main.name.to_string());
        cx.model.frame_sets.insert(0, main);
        Ok(series)
    }

    pub fn check(&mut self, cx: &mut Context, item: Item) -> Checked {
        match item {
            Item::FrameMark { time, name, kind } => {
                require!(name & VSYNC == 0, "a frame set has a reserved id");
                self.mark(cx, self.frame_sets.key(name), time, kind)?;
            }
            Item::FrameVsync { time, id } => {
                self.mark(cx, VSYNC | u64::from(id), time, FrameMarkKind::Continuous)?;
            }
            Item::FrameImage {
                frame,
                width,
                height,
                flip,
            } => {
                let data = cx.slots.image.take()?;
                let pixels = usize::from(width) * usize::from(height);
                require!(
                    width % 4 == 0 && height % 4 == 0 && data.len() == pixels / 2,
                    "an image's data does not match its size"
                );
                let skipped = cx.model.on_demand.map(|start| start.frames as i64);
                let frame = i64::from(frame) - skipped.unwrap_or(0) + 1;
                if skipped.is_some() && frame <= 1 {
                    return Ok(());
                }
                let frame = frame as usize;
                let first = self.frames_with_images.insert(frame);
                require!(first, "a frame has two images");
                cx.model.images.push(Image {
                    frame,
                    width,
                    height,
                    flip,
                    data,
                });
            }
            Item::Plot { name, time, value } => {
                // The viewer skips it without advancing its time reference.
                let point = (cx.time(time)?, value.to_f64());
                require!(point.1.is_finite(), "a non-finite value shifts later times");
                cx.model.counts.plot_points += 1;
                let kept = cx.keep_events.then_some(point);
                self.plot(cx, name).points.extend(kept);
            }
            Item::PlotConfig {
                name,
                format,
                step,
                fill,
                color,
            } => {
                require!(format < PLOT_FORMATS, "a plot has an unknown format");
                self.plot(cx, name).config = Some(PlotConfig {
                    format,
                    step,
                    fill,
                    color,
                });
            }
            Item::SysTime { time, .. } => {
                let time = cx.time(time)?;
                require!(self.last_system_time <= time, "CPU usage goes back in time");
                self.last_system_time = time;
            }
            Item::SysPower { time, name, .. } => {
                cx.time(time)?;
                cx.names.string(name)?;
            }
            Item::SectionEnter { time, id, category } => {
                require!(id != 0, "a section has the id 0");
                let open = self.open_sections.contains_key(&id);
                require!(!open, "a section is entered twice");
                let (start, end) = (cx.time(time)?, self.early_section_ends.remove(&id));
                if end.is_none() {
                    self.open_sections.insert(id, cx.model.sections.len());
                }
                cx.model.sections.push(Section {
                    time: Span { start, end },
                    category,
                    text: cx.slots.single.take()?,
                });
            }
            Item::SectionLeave { time, id } => {
                let time = cx.time(time)?;
                if let Some(index) = self.open_sections.remove(&id) {
                    cx.model.sections[index].time.end = Some(time);
                } else {
                    let earlier = self.early_section_ends.insert(id, time);
                    require!(earlier.is_none(), "a section is left twice");
                }
            }
            Item::SectionSetup { category } => {
                let name = cx.slots.single.take()?;
                cx.model.section_categories.insert(category, name);
            }
            Item::ParamSetup {
                index,
                name,
                kind,
                value,
            } => cx.model.parameters.push(Parameter {
                index,
                name: cx.names.string(name)?,
                kind,
                value,
            }),
            _ => unreachable!("not an event of a series"),
        }
        Ok(())
    }

    /// Takes an accepted answer.
    pub fn merge_namesakes(&mut self, model: &mut Model, answer: Item) {
        let Item::String { kind, id, text: t } = answer else {
            return;
        };
        if kind == KeyedString::FrameName
            && let Some(first) = self.frame_sets.name(id, text(t))
        {
            let merged = model.frame_sets.remove(&id).expect("it was asked for");
            model.frame_sets.entry(first).and_modify(|set| {
                set.frames.extend(merged.frames);
                set.frames.sort_by_key(|frame| frame.start);
            });
        } else if kind == KeyedString::PlotName
            && let Some(first) = self.plots.name(id, text(t))
        {
            let merged = model.plots.remove(&id).expect("it was asked for");
            model.plots.entry(first).and_modify(|plot| {
                plot.points.extend(merged.points);
                plot.points.sort_by_key(|&(time, _)| time);
            });
        }
    }

    /// The viewer ends without waiting for these names, and then never shows the sets.
    pub fn require_names(&self) -> Checked {
        let unnamed = &self.frame_sets.unnamed;
        require!(
            unnamed.is_empty(),
            "Terminate came before the names of the frame sets {unnamed:x?}"
        );
        Ok(())
    }

    fn mark(&mut self, cx: &mut Context, key: u64, time: i64, kind: FrameMarkKind) -> Checked {
        let time = cx.time(time)?;
        if kind == FrameMarkKind::End && !cx.model.frame_sets.contains_key(&key) {
            let forgiven = cx.model.on_demand.is_some() && cx.protocol >= FORGIVES_FRAME_ENDS_SINCE;
            require!(forgiven, "a frame ends without a start");
            return Ok(());
        }
        let continuous = kind == FrameMarkKind::Continuous;
        let set = cx.model.frame_sets.entry(key).or_insert_with(|| FrameSet {
            name: if key & VSYNC == 0 {
                self.frame_sets.unnamed.insert(key);
                cx.names.text(KeyedString::FrameName, key)
            } else {
                format!("Vsync {}", key as u32).into()
            },
            continuous,
            frames: Vec::new(),
        });
        require!(
            set.continuous == continuous,
            "a frame set mixes marks with starts and ends"
        );
        if let Some(last) = set.frames.last_mut() {
            let latest = last.end.unwrap_or(last.start);
            require!(latest <= time, "a frame set goes back in time");
            if kind == FrameMarkKind::End {
                let open = last.end.replace(time).is_none();
                require!(open, "a frame ends without a start");
                return Ok(());
            }
            require!(continuous || last.end.is_some(), "a frame starts twice");
        }
        set.frames.push(Span::open(time));
        Ok(())
    }

    fn plot<'a>(&self, cx: &'a mut Context, id: u64) -> &'a mut Plot {
        let plot = cx.model.plots.entry(self.plots.key(id));
        plot.or_insert_with(|| Plot {
            name: cx.names.text(KeyedString::PlotName, id),
            ..Plot::default()
        })
    }
}
