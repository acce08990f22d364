//! Which files the operator has named, and for what.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, OFlags};
use serde::{Deserialize, Serialize};

use crate::api::{self, Request};
use crate::config::{Config, DiskConfig};
use crate::text::quote::shown;

/// Later releases read the lasting ones, so no variant may change.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Grant {
    /// The file that the daemon was started with.
    Config(PathBuf),
    Load(PathBuf),
    Save(PathBuf),
    /// It comes to last beyond its command, since the disk is saved at any later time.
    SaveOnExit(PathBuf),
}

fn grants_for(disk: &DiskConfig) -> impl Iterator<Item = Grant> + use<> {
    let load = disk.load.clone().map(Grant::Load);
    load.into_iter().chain(disk.save_on_exit.clone().map(Grant::SaveOnExit))
}

fn append(mut file: &File, grant: &Grant) -> io::Result<()> {
    file.write_all((serde_json::to_string(grant)? + "\n").as_bytes())
}

/// Makes the memory file of the grants that outlast a serving process, with one on each line.
pub fn new_lasting_grants() -> Result<File> {
    let file = File::from(rustix::fs::memfd_create("vram-grants", MemfdFlags::CLOEXEC)?);
    rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
    Ok(file)
}

/// Grants the files that a start has named.
pub fn add_lasting_grants(
    file: &File,
    disks: &[DiskConfig],
    config_file: Option<&Path>,
) -> Result<()> {
    let known = Grants::read(file.try_clone()?)?.lasting;
    let config_file = config_file.map(|path| Grant::Config(path.into()));
    let grants = disks.iter().flat_map(grants_for).chain(config_file);
    Ok(grants.filter(|grant| !known.contains(grant)).try_for_each(|grant| append(file, &grant))?)
}

/// Whether the operator has named `image` for `--save-on-exit`, by the grants in `file`.
pub fn is_exit_image_granted(file: &File, image: &Path) -> Result<bool> {
    Ok(Grants::read(file.try_clone()?)?.lasting.contains(&Grant::SaveOnExit(image.into())))
}

/// A `reload` that is running.
#[derive(Clone)]
pub struct Reload {
    pub path: PathBuf,
    pub attached: bool,
    dry_run: bool,
}

/// A command that names files. Its grants end with its connection.
struct Command {
    client: UnixStream,
    grants: Vec<Grant>,
    reload: Option<Reload>,
}

pub struct Grants {
    file: File,
    lasting: Vec<Grant>,
    commands: Vec<Command>,
}

impl Grants {
    pub fn read(file: File) -> Result<Self> {
        let mut text = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut text, 0)?;
        let lines = text.split(|&byte| byte == b'\n');
        let lasting = lines.filter_map(|line| serde_json::from_slice(line).ok()).collect();
        Ok(Self { file, lasting, commands: Vec::new() })
    }

    pub fn forget_ended_commands(&mut self) {
        self.commands.retain(|command| !api::has_hung_up(&command.client));
    }

    pub fn note_command(&mut self, request: Request, client: UnixStream) {
        let (grants, reload) = match request {
            Request::Add { mut disk, attached, .. } => {
                disk.load.take_if(|_| attached);
                (grants_for(&disk).collect(), None)
            }
            Request::Save { file, attached: false, .. } => (vec![Grant::Save(file)], None),
            Request::Reload { config, attached, dry_run, .. } => {
                let path = config.or_else(|| self.config_file());
                (Vec::new(), path.map(|path| Reload { path, attached, dry_run }))
            }
            _ => return,
        };
        self.commands.push(Command { client, grants, reload });
    }

    fn config_file(&self) -> Option<PathBuf> {
        self.lasting.iter().rev().find_map(|grant| match grant {
            Grant::Config(path) => Some(path.clone()),
            _ => None,
        })
    }

    fn command_of(&mut self, client: &UnixStream) -> Option<&mut Command> {
        let identity = |socket| rustix::fs::fstat(socket).ok().map(|it| (it.st_dev, it.st_ino));
        let wanted = identity(client)?;
        let index = self.commands.iter().position(|it| identity(&it.client) == Some(wanted))?;
        self.commands.get_mut(index)
    }

    pub fn reload_of(&mut self, client: &UnixStream) -> Result<Reload> {
        self.command_of(client).and_then(|it| it.reload.clone()).context("no `reload` is running")
    }

    /// The `reload` of `client` has read `config`.
    pub fn note_config(&mut self, client: &UnixStream, config: &Config) {
        if let Some(command) = self.command_of(client)
            && command.reload.as_ref().is_some_and(|reload| !reload.dry_run)
        {
            command.grants = config.disk.iter().flat_map(grants_for).collect();
        }
    }

    fn has(&self, grant: &Grant) -> bool {
        let grants_it = |it: &Command| it.grants.contains(grant) && !api::has_hung_up(&it.client);
        self.lasting.contains(grant) || self.commands.iter().any(grants_it)
    }

    pub fn check_read(&mut self, image: &Path) -> Result<()> {
        if self.has(&Grant::Load(image.into())) { Ok(()) } else { self.check_replace(image) }
    }

    pub fn check_replace(&mut self, image: &Path) -> Result<()> {
        let on_exit = Grant::SaveOnExit(image.into());
        if !self.has(&on_exit) {
            ensure!(
                self.has(&Grant::Save(image.into())),
                "neither the settings nor a running command name {}",
                shown(image)
            );
        } else if !self.lasting.contains(&on_exit) {
            append(&self.file, &on_exit)?;
            self.lasting.push(on_exit);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_grant_is_for_its_purpose_and_only_that_of_save_on_exit_outlasts_its_command() {
        let file = new_lasting_grants().unwrap();
        let mut grants = Grants::read(file.try_clone().unwrap()).unwrap();
        let mut begin = |request| {
            let (client, connection) = UnixStream::pair().unwrap();
            grants.note_command(api::parse(request).unwrap(), connection);
            client
        };
        let clients = [
            begin(json!({"command": "add", "disk": {"load": "base", "save-on-exit": "own"}})),
            begin(json!({"command": "save", "file": "copy"})),
            begin(json!({"command": "save", "file": "attached", "attached": true})),
        ];
        let rights = |grants: &mut Grants| {
            ["base", "own", "copy", "attached"]
                .map(Path::new)
                .map(|path| (grants.check_read(path).is_ok(), grants.check_replace(path).is_ok()))
        };
        let (none, all) = ((false, false), (true, true));
        assert_eq!(rights(&mut grants), [(true, false), all, all, none]);
        clients.iter().for_each(|client| client.shutdown(std::net::Shutdown::Both).unwrap());
        assert_eq!(rights(&mut grants), [none, all, none, none]);
        assert_eq!(rights(&mut Grants::read(file).unwrap()), [none, all, none, none]);
    }
}
