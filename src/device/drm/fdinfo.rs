//! Reads the accounts that DRM drivers keep of each client (Linux's `drm-usage-stats.rst`).

use std::collections::HashMap;

/// What resident VRAM is called by amdgpu, amdgpu before Linux 6.13, i915 and xe.
const VRAM_KEYS: [&str; 4] =
    ["drm-resident-vram", "drm-memory-vram", "drm-resident-local0", "drm-resident-vram0"];

fn value<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(key)?.strip_prefix(':')?.trim()))
}

fn bytes(value: &str) -> Option<u64> {
    let (number, unit) = value.split_once(' ').unwrap_or((value, ""));
    let scale = match unit {
        "" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        _ => return None,
    };
    number.parse::<u64>().ok()?.checked_mul(scale)
}

/// The VRAM that the descriptors with these `fdinfo` texts hold on the card at `address`. `None`
/// if none of them says.
pub fn resident_vram(texts: impl Iterator<Item = String>, address: &str) -> Option<u64> {
    // Duplicates of a descriptor show the same client, which must count once.
    let mut clients = HashMap::new();
    for text in texts.filter(|text| value(text, "drm-pdev") == Some(address)) {
        if let Some(client) = value(&text, "drm-client-id")
            && let Some(vram) = VRAM_KEYS.iter().find_map(|key| bytes(value(&text, key)?))
        {
            clients.insert(client.to_owned(), vram);
        }
    }
    clients.into_values().reduce(u64::saturating_add)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resident(clients: &[(&str, u32, &str)]) -> Option<u64> {
        let text = |(card, id, lines): &(&str, u32, &str)| {
            format!("pos:\t0\ndrm-client-id:\t{id}\ndrm-pdev:\t{card}\n{lines}\n")
        };
        resident_vram(clients.iter().map(text), "ours")
    }

    #[test]
    fn each_drivers_spelling_is_read() {
        for (lines, bytes) in [
            ("drm-memory-vram:\t2048 KiB\ndrm-memory-gtt: \t9 KiB", 2 << 20),
            ("drm-total-vram:\t9 MiB\ndrm-resident-vram:\t3 MiB\ndrm-memory-vram:\t9 KiB", 3 << 20),
            ("drm-resident-system0:\t9 MiB\ndrm-resident-local0:\t4 KiB", 4 << 10),
            ("drm-resident-vram0:\t0", 0),
        ] {
            assert_eq!(resident(&[("ours", 1, lines)]), Some(bytes), "{lines}");
        }
    }

    #[test]
    fn clients_of_the_card_count_once_each_and_silence_is_not_zero() {
        let one = "drm-memory-vram:\t1 KiB";
        let clients = [("ours", 1, one), ("ours", 1, one), ("ours", 2, one), ("other", 3, one)];
        assert_eq!(resident(&clients), Some(2048));
        assert_eq!(resident(&[("ours", 1, "drm-engine-gfx:\t5 ns"), ("other", 3, one)]), None);
    }
}
