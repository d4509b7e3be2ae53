//! Finds the calls with which the graphics libraries present a frame.

use std::path::Path;
use std::sync::Arc;

use tracyd_symbolize::{FoundFunction, Image, Pattern, Site, Symbols};

use super::plan::{Probe, Role, Subject};

/// A library through which frames are presented.
#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    Glx,
    /// It has GLX itself, unless it is libglvnd's, which passes each call on to [`Self::Glx`].
    Gl,
    Egl,
    /// An EGL that comes with a program, and that may draw through the system's.
    BundledEgl,
    /// Programs get the extensions that present with damage straight from this driver.
    MesaEgl,
    VulkanLoader,
}

/// The beginnings of the libraries' file names. The first that fits counts.
const LIBRARIES: [(&str, Library); 6] = [
    ("libGLX.so", Library::Glx),
    ("libGL.so", Library::Gl),
    ("libEGL.so.", Library::Egl),
    ("libEGL.so", Library::BundledEgl),
    ("libEGL_mesa.so", Library::MesaEgl),
    ("libvulkan.so", Library::VulkanLoader),
];
const SWAPS_WITH_DAMAGE: [&str; 2] = ["eglSwapBuffersWithDamageKHR", "eglSwapBuffersWithDamageEXT"];
pub const VULKAN_PRESENT: &str = "vkQueuePresentKHR";

impl Library {
    pub fn at(path: &Path) -> Option<Self> {
        let name = path.file_name()?.as_encoded_bytes();
        let known = LIBRARIES
            .iter()
            .find(|it| name.starts_with(it.0.as_bytes()));
        known.map(|&(_, library)| library)
    }

    pub fn probes(self, image: &Arc<Image>) -> Vec<Probe> {
        let mut symbols = Symbols::new(image).without_lines();
        let mut exported = |name: &str| Some(export(&mut symbols, name)?.start);
        let (source, name, functions) = match self {
            Self::Gl if image.imports_any(&["__glXGLLoadGLXFunction"]) => return Vec::new(),
            Self::Glx => ("GLX", "glXSwapBuffers", vec![exported("glXSwapBuffers")]),
            Self::Gl => ("GL", "glXSwapBuffers", vec![exported("glXSwapBuffers")]),
            Self::Egl => ("EGL", "eglSwapBuffers", vec![exported("eglSwapBuffers")]),
            Self::BundledEgl => (
                "bundled EGL",
                "eglSwapBuffers",
                vec![exported("eglSwapBuffers")],
            ),
            Self::MesaEgl => {
                let functions = SWAPS_WITH_DAMAGE.map(|name| image.function_in_table(name));
                ("EGL", SWAPS_WITH_DAMAGE[0], functions.into())
            }
            Self::VulkanLoader => return device_probes(&mut symbols),
        };
        let mut functions = Vec::from_iter(functions.into_iter().flatten());
        functions.dedup();
        let sites = functions
            .into_iter()
            .filter_map(|it| image.entry_site(it).ok());
        sites
            .map(|site| present_probe(site, source, name))
            .collect()
    }
}

pub fn present_probe(site: Site, source: &str, function: &str) -> Probe {
    let role = Role::Frame {
        source: source.into(),
        is_default: true,
    };
    Probe::new(site, role, &Subject::named(function, false))
}

/// Returns where a device's dispatch table has its present function, in bytes from its start.
pub fn vulkan_present_slot(loader: &Arc<Image>) -> Option<u64> {
    let mut symbols = Symbols::new(loader).without_lines();
    loader.dispatch_slot(export(&mut symbols, VULKAN_PRESENT)?.start)
}

/// Programs call the driver's present function directly, and only a device has its address.
fn device_probes(symbols: &mut Symbols) -> Vec<Probe> {
    const NAME: &str = "vkCreateDevice";
    let sites = export(symbols, NAME).and_then(|it| symbols.call_sites(&it).ok());
    let (exits, subject) = (
        sites.into_iter().flat_map(|it| it.exits),
        Subject::named(NAME, false),
    );
    exits
        .map(|exit| Probe::new(exit.site, Role::VulkanDevice, &subject))
        .collect()
}

fn export(symbols: &mut Symbols, name: &str) -> Option<FoundFunction> {
    symbols.find_functions(&[Pattern::new(name)], 0).pop()
}
