//! Zones and frames from uprobes, for programs that have no Tracy client.
//!
//! The planner's thread finds the places to probe in each file that a program maps. The linker's
//! thread has the broker attach them to each process. The capture thread turns their hits into
//! events, and lets go of what is called too often.

mod budget;
mod calls;
mod findings;
mod frames;
mod graphics;
mod lazy_lane;
mod linker;
mod links;
mod messages;
mod opener;
mod plan;
mod planner;
pub mod prober;
pub mod recorder;
mod search;
mod shared;
mod usdt_zones;
mod vulkan;
