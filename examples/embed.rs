//! Serves a disk from inside another program, until Enter is pressed.
//!
//!     cargo run --example embed "$XDG_RUNTIME_DIR/vram.sock"

use vhost_user_vram::Disk;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let socket: String = std::env::args().nth(1).ok_or("usage: embed SOCKET")?;
    let disk: Disk =
        Disk::builder(&socket).size(256 << 20).device("auto").serial("demo").start()?;
    println!("{} bytes on {} at {socket}. Enter stops it.", disk.size(), disk.devices().join(", "));
    std::io::stdin().read_line(&mut String::new())?;
    Ok(())
}
