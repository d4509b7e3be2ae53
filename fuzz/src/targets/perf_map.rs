//! A perf map gives the same names whether it is read at once or while it grows.
//!
//! The input is the pieces in which the file is written. A marker in them stands for a long name.

use std::io::Write;

use tracyd_symbolize::PerfMap;

use super::{memory_file, split};

const PIECE_MARKER: &[u8] = b"<W>";
const LONG_MARKER: &[u8] = b"<L>";
const MOST_LONG_NAMES: usize = 4;

pub fn run(input: &[u8]) -> u64 {
    if split(input, LONG_MARKER).count() > MOST_LONG_NAMES + 1 {
        return 0;
    }
    let mut file = memory_file(&[]);
    let [mut growing, mut whole] = [(); 2].map(|()| PerfMap::new(file.try_clone().unwrap()));
    for piece in split(input, PIECE_MARKER) {
        for (index, text) in split(piece, LONG_MARKER).enumerate() {
            if index > 0 {
                file.write_all("€".repeat(10_920).as_bytes()).unwrap();
            }
            file.write_all(text).unwrap();
        }
        growing.refresh().unwrap();
    }
    whole.refresh().unwrap();

    let text = String::from_utf8_lossy(input);
    let numbers = text.split(|it: char| !it.is_ascii_hexdigit());
    let addresses = numbers.filter_map(|it| u64::from_str_radix(it, 16).ok());
    let mut named = 0;
    for address in addresses.flat_map(|it| [it.wrapping_sub(1), it]) {
        let found = whole.resolve(address);
        assert_eq!(found, growing.resolve(address));
        if let Some(found) = found {
            assert!(address - found.function_start < found.function_size);
            assert!(!found.frames[0].function.contains('\n'));
            named += 1;
        }
    }
    file.set_len(0).unwrap();
    assert!(!growing.refresh().unwrap());
    named
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "1000 20 first\n1020 10 JS:*second app.js:1:2\n<W>1010 18 over both\n",
        "\u{feff}0x7f0000001000  0x40  größe\r\n\r\n7f00000020<W>00 8 half a line\n",
        "10 10 a<L><L>\n20 10 <L><W><L>b\nffffffffffffff00 ff last\n",
    ];
    seeds.map(Vec::from).into()
}
