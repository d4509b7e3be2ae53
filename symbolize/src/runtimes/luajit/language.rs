//! Recognizes LuaJIT in an image. Its reader gives lines, and its names are Lua's.

use super::super::lua::Lua;
use super::{HoldsLuaJit, LuaJit, interpreter};
use crate::elf::Image;
use crate::scripts::{Build, Language, RawFrame};

impl Language for LuaJit {
    fn name(&self) -> &'static str {
        "LuaJIT"
    }

    fn id(&self) -> u32 {
        4
    }

    /// Builds have no useful version, so only the reader's checks can refuse one.
    fn recognize(&self, image: &Image) -> Option<Build> {
        let interpreter = image
            .derived::<HoldsLuaJit>()
            .0
            .then(|| interpreter(image))??;
        Some(Build {
            version: None,
            is_supported: true,
            dispatch_loop: vec![interpreter.code.clone()],
        })
    }

    fn is_own_file(&self, file_name: &str) -> bool {
        file_name
            .strip_prefix("lib")
            .unwrap_or(file_name)
            .starts_with("luajit")
    }

    fn is_own_function(&self, name: &[u8]) -> Option<bool> {
        match name.starts_with(b"lj_") || name.starts_with(b"luaJIT_") {
            true => Some(true),
            false => Lua.is_own_function(name),
        }
    }

    fn names(&self, frame: &RawFrame) -> (String, String) {
        Lua.names(frame)
    }
}
