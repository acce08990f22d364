//! The TOML config file.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::Config;

impl Config {
    /// Relative paths in the file are relative to its folder.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let mut config = parse(&decode(&std::fs::read(path)?)?)?;
            let file = std::path::absolute(path)?;
            let folder = file.parent().unwrap_or(&file);
            config.control = config.control.map(|control| folder.join(control));
            for (number, disk) in (1..).zip(&mut config.disk) {
                ensure!(disk.socket_path.is_some(), "[[disk]] number {number} has no socket-path");
                disk.anchor(folder);
            }
            Ok(config)
        };
        read().with_context(|| path.display().to_string())
    }
}

fn decode(bytes: &[u8]) -> Result<String> {
    ensure!(!bytes.contains(&0), "it is UTF-16 or binary: save it as UTF-8");
    let text = std::str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        anyhow!("line {line} is not UTF-8: save the file as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

fn parse(text: &str) -> Result<Config> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start));
        let Some(line) = before.map(|before| before.split('\n').count()) else {
            return anyhow!("{error}");
        };
        let source = text.lines().nth(line - 1).unwrap_or_default().trim();
        anyhow!("line {line} (`{source}`): {}", error.message())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::{GIB, Size};

    fn complaint(text: &str) -> String {
        parse(text).unwrap_err().to_string()
    }

    #[test]
    fn a_file_from_windows_reads_the_same() {
        let text =
            "\u{feff}[[disk]]\r\nsize = '1.5 GB'\r\ndevice = 'cuda:0=1G'\r\nblock-size = 4096\r\n";
        let disk = &parse(&decode(text.as_bytes()).unwrap()).unwrap().disk[0];
        assert_eq!((disk.size, disk.block_size), (Some(Size(GIB * 3 / 2)), Size(4096)));
        assert_eq!(disk.device, ["cuda:0=1G".parse().unwrap()]);
        assert_eq!((disk.num_queues, disk.pin_limit), (64, Size(8 * GIB)));
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        assert!(
            complaint("[[disk]]\n\nszie = '1G'")
                .starts_with("line 3 (`szie = '1G'`): unknown field `szie`")
        );
        assert!(
            complaint("[[disk]]\nsize = '1Q'")
                .starts_with("line 2 (`size = '1Q'`): '1Q' is not a size")
        );
        assert!(complaint("[[disk]]\ndevice = ['ram', 'gpu']").contains("'gpu' is not a device"));
        assert!(complaint("[[disk]]\nsize = 4G").starts_with("line 2"));
    }
}
