//! The images that hold a saved VM's disks until it is restored, and their deletion once the VM no
//! longer exists.
//!
//! Neither manager calls a hook when a stopped VM is undefined or destroyed. So each run of a hook
//! looks for such images, and so does a timer. An image stays unless the manager's own files show
//! that its VM has gone: a folder that cannot be read shows nothing.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::managers::proxmox_vm;
use super::vm::{HookSettings, Vm, is_uuid};
use crate::api::GuestNote;
use crate::sys::open_without_waiting;
use crate::text::quote::shown;

/// How long an image outlives its domain. The file of `virsh save` still restores a domain that has
/// been undefined, and people undefine a domain in order to define it anew.
const RETENTION: Duration = Duration::from_secs(7 * 24 * 3600);
/// A domain's UUID comes early in its definition, and in the XML at the start of a save file.
const HEAD: u64 = 16 << 10;
/// The extension of an empty file beside a domain's images, whose time says when the
/// domain was last seen defined. A transient domain has none, so its images are kept.
const LAST_SEEN: &str = "defined";

/// How a VM was saved. Each kind has images of its own.
#[derive(Clone, Copy, PartialEq)]
pub enum Save {
    /// By `virsh managedsave`, or by hibernation in Proxmox. The VM's next start restores it,
    /// unless the saved state has been dropped.
    Managed,
    /// To a file of the user's, which may be restored at any later start, or never.
    ToFile,
}

impl Save {
    const ALL: [Self; 2] = [Self::Managed, Self::ToFile];

    fn suffix(self) -> &'static str {
        if self == Self::Managed { ".managed.img" } else { ".saved.img" }
    }

    /// The path has the VM's identity, since another VM may get its name, and so its disks' names.
    pub fn image(self, vm: &Vm, disk: &str, settings: &HookSettings) -> PathBuf {
        settings.images.join(format!("{}.{disk}{}", vm.image_stem(), self.suffix()))
    }
}

pub fn delete_all(vm: &Vm, disk: &str, settings: &HookSettings) -> Result<()> {
    Save::ALL.into_iter().try_for_each(|save| delete(&save.image(vm, disk, settings)))
}

/// The guest note goes first, since pruning finds a note only by its image.
fn delete(image: &Path) -> Result<()> {
    remove_file(&GuestNote::path_beside(image)).and_then(|()| remove_file(image))
}

/// Follows no link, since the daemon could plant one in its folder.
fn remove_file(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot delete {}", shown(path))),
    }
}

struct Image {
    path: PathBuf,
    /// See [`Vm::image_stem`].
    stem: String,
    save: Save,
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

fn images(settings: &HookSettings) -> impl Iterator<Item = Image> {
    files_in(&settings.images).unwrap_or_default().into_iter().filter_map(|path| {
        let name = path.file_name()?.to_str()?;
        let save = Save::ALL.into_iter().find(|save| name.ends_with(save.suffix()))?;
        Some(Image { stem: name.split('.').next()?.into(), path, save })
    })
}

fn delete_orphan(image: &Path) -> Result<()> {
    delete(image).map(|()| log::info!("{} is deleted, since its VM no longer exists", shown(image)))
}

/// Leaves the images of `busy`, the VM that is starting or stopping.
pub fn prune_libvirt(busy: Option<&Vm>, settings: &HookSettings) -> Result<()> {
    let is_libvirts = |stem: &str| stem.strip_prefix("libvirt-").is_some_and(is_uuid);
    let found: Vec<_> = images(settings).filter(|image| is_libvirts(&image.stem)).collect();
    if !found.is_empty() {
        let defined = match stems_in(&settings.libvirt_domains, "xml") {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            defined => defined.context(shown(&settings.libvirt_domains))?,
        };
        let saved = stems_in(&settings.managed_saves, "save");
        let saved = saved.context(shown(&settings.managed_saves))?;
        for Image { path, stem, save } in found {
            let last_seen = settings.images.join(&stem).with_extension(LAST_SEEN);
            let stem = Some(stem);
            if save == Save::ToFile && defined.contains(&stem) {
                touch(&last_seen).with_context(|| format!("cannot write {}", shown(&last_seen)))?;
            }
            // A file that shows no UUID may be any domain's.
            let may_be_in = |stems: &[_]| stems.contains(&None) || stems.contains(&stem);
            let is_unwanted = match save {
                Save::Managed => !may_be_in(&saved),
                Save::ToFile => has_expired(&path, &last_seen).unwrap_or(false),
            };
            if is_unwanted && !may_be_in(&defined) && busy.map(Vm::image_stem) != stem {
                delete_orphan(&path)?;
            }
        }
    }
    let left: Vec<_> = images(settings).map(|image| image.stem).collect();
    for file in files_in(&settings.images).unwrap_or_default() {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let is_last_seen = file.extension().is_some_and(|it| it == LAST_SEEN) && is_libvirts(&stem);
        if is_last_seen && !left.contains(&stem) {
            remove_file(&file)?;
        }
    }
    Ok(())
}

/// For each file in one of libvirt's folders, its domain's image stem, if the file shows a UUID.
fn stems_in(folder: &Path, extension: &str) -> io::Result<Vec<Option<String>>> {
    let stem_in = |file: PathBuf| {
        let mut head = Vec::new();
        open_without_waiting(&file).ok()?.take(HEAD).read_to_end(&mut head).ok()?;
        let head = String::from_utf8_lossy(&head);
        let (uuid, _) = head.split_once("<uuid>")?.1.split_once("</uuid>")?;
        is_uuid(uuid).then(|| format!("libvirt-{}", uuid.to_ascii_lowercase()))
    };
    let mut files = files_in(folder)?;
    files.retain(|file| file.extension().is_some_and(|it| it == extension));
    Ok(files.into_iter().map(stem_in).collect())
}

fn touch(path: &Path) -> io::Result<()> {
    // The folder is the daemon's, so no link in it is followed.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().append(true).create(true).custom_flags(flags).open(path)?;
    file.set_modified(SystemTime::now())
}

fn has_expired(image: &Path, last_seen: &Path) -> io::Result<bool> {
    let saved_at = image.symlink_metadata()?.modified()?;
    let seen_at = last_seen.symlink_metadata()?.modified()?;
    // An image that is newer than `last_seen` was saved from a domain that had become transient.
    Ok(saved_at <= seen_at && seen_at.elapsed().is_ok_and(|time| time > RETENTION))
}

pub fn prune_proxmox(settings: &HookSettings) -> Result<()> {
    let nodes = &settings.proxmox_nodes;
    for Image { path, stem, .. } in images(settings) {
        let id = stem.strip_prefix("proxmox-").and_then(|rest| rest.split('-').next());
        let Some(Ok(id)) = id.map(str::parse) else { continue };
        let config = proxmox_config(id, nodes);
        let config = config.context(format!("cannot look for VM {id} in {}", shown(nodes)))?;
        if config.is_none_or(|config| proxmox_vm(id, &config).image_stem() != stem) {
            delete_orphan(&path)?;
        }
    }
    Ok(())
}

/// `None` if no node has a VM with this ID. It fails while the cluster's files are not mounted.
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
