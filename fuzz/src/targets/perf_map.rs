//! A perf map gives the same names whether it is read at once or while it grows, and a key
//! keeps the name that it once had.
//!
//! The input is the pieces in which the file is written. A marker in them stands for a long name.

use std::fs::File;
use std::io::Write;

use tracyd_symbolize::{JitFunctions, MapLine, MapTail, PerfMap, ProcessAddress};

use super::input::{memory_file, split};

const PIECE_MARKER: &[u8] = b"<W>";
const LONG_MARKER: &[u8] = b"<L>";
const MAX_LONG_NAMES: usize = 4;

pub fn run(input: &[u8]) -> u64 {
    if split(input, LONG_MARKER).count() > MAX_LONG_NAMES + 1 {
        return 0;
    }
    let mut file = memory_file(&[]);
    let open = |file: &File| PerfMap::new(file.try_clone().unwrap(), MapTail::default());
    let (mut map, mut growing) = (open(&file), JitFunctions::default());
    let text = String::from_utf8_lossy(input);
    let numbers = text.split(|it: char| !it.is_ascii_hexdigit());
    let addresses = numbers.filter_map(|it| u64::from_str_radix(it, 16).ok());
    let addresses = addresses.map(ProcessAddress);
    let addresses = Vec::from_iter(addresses.flat_map(|it| [it.wrapping_sub(1), it]).take(256));
    let name = |functions: &JitFunctions, key| functions.name(key).map(String::from);
    let (mut time, mut earlier) = (0, Vec::new());
    for piece in split(input, PIECE_MARKER) {
        for (index, text) in split(piece, LONG_MARKER).enumerate() {
            if index > 0 {
                file.write_all("€".repeat(10_920).as_bytes()).unwrap();
            }
            file.write_all(text).unwrap();
        }
        time += 1;
        read(&mut map, &mut growing, time);
        let keys = addresses.iter().map(|&it| growing.key(it, time));
        earlier.extend(keys.filter_map(|key| Some((key, name(&growing, key)?))));
    }
    for (key, then) in earlier {
        assert_eq!(name(&growing, key), Some(then));
    }

    let mut whole = JitFunctions::default();
    read(&mut open(&file), &mut whole, 0);
    let mut named = 0;
    for address in addresses {
        let found = name(&whole, whole.key(address, time));
        assert_eq!(found, name(&growing, growing.key(address, time)));
        if let Some(found) = found {
            assert!(!found.contains('\n'));
            named += 1;
        }
    }
    assert!(map.has_same_tail() && map.has_same_content().unwrap());
    file.set_len(0).unwrap();
    assert_eq!(map.has_same_tail(), map.bytes_read() == 0);
    named
}

fn read(map: &mut PerfMap, functions: &mut JitFunctions, time: u64) {
    let size = map.file().metadata().unwrap().len();
    let mut insert =
        |line: MapLine| (functions.insert(line.addresses, line.name, time..time)).unwrap();
    while map.read(size, &mut insert).unwrap() {}
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "1000 20 first\n1020 10 JS:*second app.js:1:2\n<W>1010 18 over both\n",
        "\u{feff}0x7f0000001000  0x40  größe\r\n\r\n7f00000020<W>00 8 half a line\n",
        "10 10 a<L><L>\n20 10 <L><W><L>b\nffffffffffffff00 ff last\n",
    ];
    seeds.map(Vec::from).into()
}
