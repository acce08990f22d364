//! Deletes the images of saved VMs that no longer exist.
//!
//! Neither manager calls a hook when a stopped VM is undefined or destroyed. So each run of a hook
//! looks for such images, and so does a timer. An image stays unless the manager's own files show
//! that its VM has gone: a folder that cannot be read shows nothing.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::proxmox;
use super::saved::{Save, delete_image, stem_of};
use super::settings::Settings;
use super::vm::is_uuid;
use crate::sys::open_without_waiting;
use crate::text::quote::shown;

/// The file of `virsh save` still restores a domain that has been undefined, and people undefine a
/// domain in order to define it anew.
const GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
/// A domain's UUID comes early in its definition, and in the XML at the start of a save file.
const HEAD: u64 = 16 << 10;
/// Of an empty file beside a domain's images, whose time says when the domain was last seen defined.
/// A transient domain has none, so its images stay, as its save file does.
const SEEN_DEFINED: &str = "defined";

struct Image {
    path: PathBuf,
    /// See [`stem_of`].
    stem: String,
    save: Save,
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn images(settings: &Settings) -> Vec<Image> {
    let image = |path: PathBuf| {
        let name = path.file_name()?.to_str()?;
        let save = Save::ALL.into_iter().find(|save| name.ends_with(save.suffix()))?;
        let stem = name.split('.').next()?.into();
        Some(Image { path, stem, save })
    };
    files_in(&settings.images).unwrap_or_default().into_iter().filter_map(image).collect()
}

fn delete(image: &Image) -> Result<()> {
    delete_image(&image.path)?;
    log::info!("{} is deleted, since its VM no longer exists", shown(&image.path));
    Ok(())
}

/// Spares the images whose names have the stem `spared`: that VM is starting or stopping.
pub fn delete_for_libvirt(spared: Option<&str>, settings: &Settings) -> Result<()> {
    let mut images = images(settings);
    images.retain(|image| image.stem.strip_prefix("libvirt-").is_some_and(is_uuid));
    if !images.is_empty() {
        let defined = match domains_in(&settings.libvirt_domains, "xml") {
            Err(error) if error.kind() == ErrorKind::NotFound => Domains::default(),
            defined => defined.with_context(|| shown(&settings.libvirt_domains))?,
        };
        let saved = domains_in(&settings.managed_saves, "save")
            .with_context(|| shown(&settings.managed_saves))?;
        for image in &images {
            let mark = settings.images.join(&image.stem).with_extension(SEEN_DEFINED);
            if image.save == Save::ToFile && defined.stems.contains(&image.stem) {
                touch(&mark).with_context(|| format!("cannot write {}", shown(&mark)))?;
            }
            let is_unwanted = match image.save {
                Save::Managed => !saved.may_have(&image.stem),
                Save::ToFile => has_outlived_grace(&image.path, &mark).unwrap_or(false),
            };
            if is_unwanted && !defined.may_have(&image.stem) && spared != Some(&image.stem) {
                delete(image)?;
            }
        }
    }
    delete_unused_marks(settings)
}

/// The domains that have a file in one of libvirt's folders.
#[derive(Default)]
struct Domains {
    stems: HashSet<String>,
    /// A file shows no UUID, so it may be any domain's.
    has_unknown: bool,
}

impl Domains {
    fn may_have(&self, stem: &str) -> bool {
        self.has_unknown || self.stems.contains(stem)
    }
}

fn domains_in(folder: &Path, extension: &str) -> io::Result<Domains> {
    let files = files_in(folder)?;
    let mut domains = Domains::default();
    for file in files.iter().filter(|file| file.extension().is_some_and(|it| it == extension)) {
        match uuid_in(file) {
            Some(uuid) => drop(domains.stems.insert(format!("libvirt-{uuid}"))),
            None => domains.has_unknown = true,
        }
    }
    Ok(domains)
}

fn uuid_in(file: &Path) -> Option<String> {
    let mut head = Vec::new();
    open_without_waiting(file).ok()?.take(HEAD).read_to_end(&mut head).ok()?;
    let head = String::from_utf8_lossy(&head);
    let (uuid, _) = head.split_once("<uuid>")?.1.split_once("</uuid>")?;
    is_uuid(uuid).then(|| uuid.to_ascii_lowercase())
}

fn touch(path: &Path) -> io::Result<()> {
    // The folder is the daemon's, so no link in it is followed.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().append(true).create(true).custom_flags(flags).open(path)?;
    file.set_modified(SystemTime::now())
}

fn has_outlived_grace(image: &Path, mark: &Path) -> io::Result<bool> {
    let saved_at = image.symlink_metadata()?.modified()?;
    let seen_at = mark.symlink_metadata()?.modified()?;
    // An image that is newer than the mark was saved from a domain that had become transient.
    Ok(saved_at <= seen_at && seen_at.elapsed().is_ok_and(|time| time > GRACE))
}

fn delete_unused_marks(settings: &Settings) -> Result<()> {
    let images = images(settings);
    for file in files_in(&settings.images).unwrap_or_default() {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        let is_mark = file.extension().is_some_and(|it| it == SEEN_DEFINED)
            && stem.strip_prefix("libvirt-").is_some_and(is_uuid);
        if is_mark && !images.iter().any(|image| image.stem == stem) {
            fs::remove_file(&file).with_context(|| format!("cannot delete {}", shown(&file)))?;
        }
    }
    Ok(())
}

pub fn delete_for_proxmox(settings: &Settings) -> Result<()> {
    for image in images(settings) {
        let id = image.stem.strip_prefix("proxmox-").and_then(|rest| rest.split('-').next());
        let Some(id) = id.and_then(|id| id.parse().ok()) else { continue };
        let config = proxmox_config(id, &settings.proxmox_nodes).with_context(|| {
            format!("cannot look for VM {id} in {}", shown(&settings.proxmox_nodes))
        })?;
        if config.is_none_or(|config| stem_of(&proxmox::vm(id, &config)) != image.stem) {
            delete(&image)?;
        }
    }
    Ok(())
}

/// `None` if no node has a VM with this ID. It fails while the cluster's file system is not mounted.
fn proxmox_config(id: u32, nodes: &Path) -> io::Result<Option<String>> {
    for node in files_in(nodes)? {
        match fs::read(node.join(format!("qemu-server/{id}.conf"))) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            config => return Ok(Some(String::from_utf8_lossy(&config?).into())),
        }
    }
    // It may have been unmounted meanwhile.
    nodes.metadata().map(|_| None)
}
