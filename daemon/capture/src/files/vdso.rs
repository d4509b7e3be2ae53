//! The vDSO, which no file holds.

use std::fs::File;
use std::io;

use tracyd_symbolize::Image;

use crate::input::mapped_code::MappedCode;

/// Reads tracyd's own vDSO, which is the same in every 64-bit process.
pub fn own_vdso() -> anyhow::Result<Image> {
    let mut maps = MappedCode::list(File::open("/proc/self/maps")?)?;
    let vdso = maps
        .find(MappedCode::is_vdso)
        .ok_or(io::Error::from(io::ErrorKind::NotFound))?;
    let mut bytes = vec![0; (vdso.end - vdso.start) as usize];
    let range = nix::sys::uio::RemoteIoVec {
        base: vdso.start as usize,
        len: bytes.len(),
    };
    nix::sys::uio::process_vm_readv(
        nix::unistd::Pid::this(),
        &mut [io::IoSliceMut::new(&mut bytes)],
        &[range],
    )?;
    Ok(Image::from_bytes(bytes)?)
}
