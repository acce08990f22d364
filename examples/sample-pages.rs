//! Samples the anonymous memory of real programs, which is what a guest swaps out, for
//! `vhost-user-vram bench --compress --pages FILE`:
//!
//! ```sh
//! cargo run --example sample-pages -- FILE
//! ```
//!
//! It takes as many pages from each of clang, Java, Node, Python and SQLite, and none that is
//! same-filled. A program that is not installed is named and left out. The programs work on this
//! machine's C headers, and get nothing of the environment but `PATH`.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal};

const PAGE: usize = 4096;
const PAGES_EACH: usize = 4096;
/// How much of the headers the programs work on.
const TEXT: usize = 16 << 20;

/// It runs in a folder with the files `text`, `Words.java` and `patterns.cc`. It prints its first
/// line when its heap is built, and then stays, since its input is open or its output is not read.
struct Subject {
    /// The names under which it may be installed.
    programs: &'static [&'static str],
    arguments: &'static [&'static str],
}

const SUBJECTS: [Subject; 5] = [
    Subject {
        programs: &["clang++", "clang++-15"],
        arguments: &["-fintegrated-cc1", "-O1", "-g", "-S", "patterns.cc", "-o", "-"],
    },
    Subject { programs: &["java"], arguments: &["Words.java"] },
    Subject { programs: &["node", "nodejs"], arguments: &["-e", NODE] },
    Subject { programs: &["python3"], arguments: &["-c", PYTHON] },
    Subject { programs: &["sqlite3"], arguments: &["-batch", "-bail", "-cmd", SQLITE, ":memory:"] },
];

/// The compiler, when it has optimised the standard library's templates and begins to emit them.
const CPP: &str = r#"
#include <iostream>
#include <map>
#include <regex>
template <typename Text> void count(const Text& text, const Text& pattern) {
    std::basic_regex<typename Text::value_type> expression(pattern);
    std::map<Text, int> seen;
    using Matches = std::regex_iterator<typename Text::const_iterator>;
    for (Matches it(text.begin(), text.end(), expression), end; it != end; ++it) seen[it->str()]++;
    std::cout << seen.size();
}
template void count(const std::string&, const std::string&);
"#;

/// A search index from each word to the lines that have it.
const JAVA: &str = r#"
import java.nio.file.*;
import java.util.*;
class Words {
    public static void main(String[] arguments) throws Exception {
        List<String> lines = Files.readAllLines(Path.of("text"));
        Map<String, List<Integer>> places = new HashMap<>();
        int number = 0;
        for (String line : lines) {
            number++;
            for (String word : line.split("[^A-Za-z0-9_]+")) {
                places.computeIfAbsent(word, unused -> new ArrayList<>()).add(number);
            }
        }
        System.out.println(places.size());
        System.in.read();
        System.out.println(places.size() + lines.size());
    }
}
"#;

/// A server's cache of documents.
const NODE: &str = r#"
const cache = new Map();
for (const body of fs.readFileSync('text', 'latin1').split('\n')) {
    const tags = body.match(/\w+/g) ?? [];
    cache.set(cache.size, { body, tags, rank: Math.random(), expires: new Date(cache.size * 6e4) });
}
console.log(cache.size);
process.stdin.on('data', () => console.log(cache.size));
"#;

/// A linter's syntax trees of the standard library, and a table of records.
const PYTHON: &str = r#"
import ast, glob, os, sys
sources = {name: open(name, 'rb').read() for name in glob.glob(os.path.dirname(os.__file__) + '/*.py')}
trees = {name: ast.parse(source) for name, source in sources.items()}
records = [dict(number=number, line=line, weight=len(line) / 80) for number, line in enumerate(open('text'))]
print(len(records), flush=True)
sys.stdin.read()
"#;

/// A database in memory, with an index.
const SQLITE: &str = "
create table lines(number integer primary key, added real, line text);
insert into lines(added, line) select julianday() + key / 86400.0, value from json_each(
    '[' || replace(json_quote(replace(cast(readfile('text') as text), '\\', '/')), '\\n', '\",\"') || ']');
create index by_line on lines(line);
select count(*) from lines;
";

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let output = match &arguments[..] {
        [output] if !output.as_encoded_bytes().starts_with(b"-") => Path::new(output),
        _ => bail!("usage: sample-pages FILE"),
    };
    let folder = tempfile::tempdir()?;
    let mut text = Vec::new();
    read_headers(Path::new("/usr/include"), &mut text).context("cannot read /usr/include")?;
    ensure!(!text.is_empty(), "there are no headers in /usr/include; install libc6-dev");
    std::fs::write(folder.path().join("text"), text)?;
    std::fs::write(folder.path().join("Words.java"), JAVA)?;
    std::fs::write(folder.path().join("patterns.cc"), CPP)?;

    let mut sample = Vec::new();
    for subject in &SUBJECTS {
        let name = subject.programs[0];
        let Some(mut child) = subject.start(folder.path())? else {
            println!("{name}: not installed, and left out");
            continue;
        };
        let pages = sample_when_ready(&mut child);
        child.kill()?;
        child.wait()?;
        let pages = pages.with_context(|| format!("cannot sample {name}"))?;
        println!("{name}: {} pages", pages.len());
        sample.extend(pages);
    }
    ensure!(!sample.is_empty(), "none of the programs is installed");
    std::fs::write(output, sample.as_flattened())
        .with_context(|| format!("cannot write {}", output.display()))
}

/// Appends the ASCII of the headers under `folder`, in the order of their names, up to [`TEXT`].
fn read_headers(folder: &Path, text: &mut Vec<u8>) -> std::io::Result<()> {
    let mut entries = std::fs::read_dir(folder)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(|entry| entry.file_name());
    for entry in entries {
        if text.len() >= TEXT {
            break;
        }
        let kind = entry.file_type()?;
        if kind.is_dir() {
            read_headers(&entry.path(), text)?;
        } else if kind.is_file() {
            text.extend(std::fs::read(entry.path())?.into_iter().filter(u8::is_ascii));
        }
    }
    Ok(())
}

impl Subject {
    /// `None` if it is not installed.
    fn start(&self, folder: &Path) -> Result<Option<Child>> {
        for program in self.programs {
            let mut command = Command::new(program);
            command.args(self.arguments).current_dir(folder);
            command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
            match command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() {
                Ok(child) => return Ok(Some(child)),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error).context(format!("cannot start {program}")),
            }
        }
        Ok(None)
    }
}

fn sample_when_ready(child: &mut Child) -> Result<Vec<[u8; PAGE]>> {
    let output = child.stdout.as_mut().context("it has no output")?;
    let printed = BufReader::new(output).read_line(&mut String::new())?;
    ensure!(printed > 0, "it has ended before it was ready");
    rustix::process::kill_process(Pid::from_child(child), Signal::STOP)?;

    let mut addresses = resident_anonymous_pages(child.id())?;
    fastrand::Rng::with_seed(0).shuffle(&mut addresses);
    let memory = File::open(format!("/proc/{}/mem", child.id()))?;
    let mut pages = Vec::new();
    for address in addresses {
        let mut page = [0; PAGE];
        memory.read_exact_at(&mut page, address)?;
        let is_same_filled = page[8..] == page[..PAGE - 8];
        if !is_same_filled {
            pages.push(page);
        }
        if pages.len() == PAGES_EACH {
            break;
        }
    }
    Ok(pages)
}

/// The addresses of a process's pages that are in memory, private, writable and of no file.
fn resident_anonymous_pages(pid: u32) -> Result<Vec<u64>> {
    let system_page = rustix::param::page_size() as u64;
    let pagemap = File::open(format!("/proc/{pid}/pagemap"))?;
    let mut addresses = Vec::new();
    for line in std::fs::read_to_string(format!("/proc/{pid}/maps"))?.lines() {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [range, "rw-p" | "rwxp", _offset, _device, "0", ..] = fields[..] else { continue };
        let (start, end) = range.split_once('-').context("a mapping has no range")?;
        let start = u64::from_str_radix(start, 16)?;
        let end = u64::from_str_radix(end, 16)?;
        // There is an entry of eight bytes for each page, whose top bit says that it is present.
        let mut entries = vec![[0; 8]; ((end - start) / system_page) as usize];
        pagemap.read_exact_at(entries.as_flattened_mut(), start / system_page * 8)?;
        let is_present = |address: &u64| {
            u64::from_ne_bytes(entries[((address - start) / system_page) as usize]) >> 63 == 1
        };
        addresses.extend((start..end).step_by(PAGE).filter(is_present));
    }
    Ok(addresses)
}
