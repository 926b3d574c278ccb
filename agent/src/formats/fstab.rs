//! `/etc/fstab`, as bytes: its comments may be in any encoding, and must come back as they were.

/// Comments out each entry whose type is swap.
pub fn without_swap(fstab: &[u8]) -> Vec<u8> {
    let edit = |line| [if is_swap(line) { &b"#"[..] } else { b"" }, line];
    fstab.split_inclusive(|byte| *byte == b'\n').flat_map(edit).flatten().copied().collect()
}

fn is_swap(line: &[u8]) -> bool {
    let mut fields = line.split(u8::is_ascii_whitespace).filter(|field| !field.is_empty());
    fields.next().is_some_and(|device| !device.starts_with(b"#")) && fields.nth(1) == Some(b"swap")
}

#[cfg(test)]
mod tests {
    use rand::{SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    #[test]
    fn exactly_the_swap_entries_are_commented_out_once() {
        let lines: [(&[u8], bool); 9] = [
            (b"/dev/sda2 none swap sw 0 0\n", true),
            (b"  UUID=1\tswap\tswap\tdefaults\r\n", true),
            (b"/swapfile none swap\n", true),
            (b"/dev/sdb /srv/swapdata xfs defaults 0 0\n", false),
            (b"LABEL=swap /swap ext4 defaults\n", false),
            (b" # /dev/sda2 none swap sw\n", false),
            (b"# a swap caf\xe9\n", false),
            (b"swap\n", false),
            (b"\n", false),
        ];
        let mut random = StdRng::seed_from_u64(7);
        for _ in 0..300 {
            let (mut fstab, mut expected) = (Vec::new(), Vec::new());
            for (line, is_swap) in lines.sample(&mut random, 5) {
                fstab.extend(*line);
                expected.extend(is_swap.then_some(b'#').iter().chain(*line));
            }
            assert_eq!(without_swap(&fstab), expected);
            assert_eq!(without_swap(&expected), expected);
        }
    }
}
