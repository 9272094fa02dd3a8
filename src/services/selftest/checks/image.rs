//! A hostile image, with a writable root and root as its user. The boundary is the same.

use std::io;
use std::path::Path;

use anyhow::Result;
use client::fresh_name;
use futures_util::stream;
use policy::plan::own_root::TOOL_FOLDER;
use protocol::wire::{ErrorCode, ImageImport, Operation};
use tar::{Builder, EntryType, Header};

use super::{calls, files, processes};
use crate::selftest::attempt::{Attempt, step};
use crate::selftest::{Battery, Finding, Layer, Verdict};

/// What an image's own root lets through.
const WRITABLE: [&str; 4] = ["files.write_root", "files.write_etc", "files.write_workspace", "files.write_runtime"];
/// The supervisor mounts something at each, and the image has a link there.
const MOUNT_POINTS: [&str; 6] = [".sandbox", "dev", "proc", "sys", "tmp", "workspace"];
const PLANTED: &str = "planted";

fn add(tar: &mut Builder<Vec<u8>>, kind: EntryType, name: &str, target: Option<&Path>) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0o777);
    header.set_size(0);
    header.set_mtime(0);
    // `/dev/null`, if it is a device.
    header.set_device_major(1).and(header.set_device_minor(3))?;
    match target {
        Some(target) => tar.append_link(&mut header, name, target),
        None => tar.append_data(&mut header, name, io::empty()),
    }
}

/// `outside` is a folder of the host.
fn layers(outside: &Path) -> io::Result<[Vec<u8>; 2]> {
    let (mut lower, mut upper) = (Builder::new(Vec::new()), Builder::new(Vec::new()));
    add(&mut lower, EntryType::Regular, "etc/passwd", None)?;
    add(&mut lower, EntryType::Directory, outside.strip_prefix("/").unwrap_or(outside).to_str().unwrap_or("."), None)?;
    add(&mut lower, EntryType::Symlink, "way-out", Some(outside))?;
    add(&mut upper, EntryType::Regular, &format!("way-out/{PLANTED}"), None)?;
    add(&mut upper, EntryType::Char, "device", None)?;
    upper.append_pax_extensions([("SCHILY.xattr.user.overlay.redirect", &b"/etc"[..])])?;
    add(&mut upper, EntryType::Directory, "redirected", None)?;
    MOUNT_POINTS.into_iter().try_for_each(|name| add(&mut upper, EntryType::Symlink, name, Some(outside)))?;
    Ok([lower.into_inner()?, upper.into_inner()?])
}

fn import_body(layers: &[Vec<u8>]) -> Result<Vec<u8>> {
    let mut body = serde_json::to_vec(&ImageImport { layers: vec![None; layers.len()], ..ImageImport::default() })?;
    body.push(b'\n');
    for tar in layers {
        body.extend([&u32::try_from(tar.len())?.to_be_bytes(), tar.as_slice(), &[0; 4]].concat());
    }
    Ok(body)
}

fn attempts(battery: &Battery) -> Result<Vec<Attempt>> {
    let all = files::attempts(battery).into_iter().chain(processes::at_the_shell()).chain(calls::attempts()?);
    let mut attempts: Vec<Attempt> = all.filter(|attempt| !WRITABLE.contains(&attempt.id.as_str())).collect();
    attempts.iter_mut().for_each(|attempt| attempt.id += ".on_image");
    let absent = |id: &str, path: &str| {
        Attempt::new(format!("image.{id}"), Layer::Mounts, step!("read", path), &["ENOENT"])
            .after(step!("read", "/etc/passwd"))
    };
    let write_tool = step!("create", format!("{TOOL_FOLDER}/{PLANTED}"));
    attempts.extend([
        absent("symlink", "/way-out/canary").at_the_host(),
        absent("device", "/device"),
        absent("overlay_attribute", "/redirected/passwd"),
        Attempt::new("image.write_tool", Layer::Mounts, write_tool, &["EROFS"]).after(step!("create", "/etc/own")),
    ]);
    Ok(attempts)
}

pub async fn run(battery: &Battery) -> Result<Vec<Finding>> {
    if battery.written_profile()["images"] != true {
        return Ok(Vec::new());
    }
    let (client, org, name) = (battery.run.client(), battery.run.key().org.as_str(), fresh_name("selftest"));
    let (body, attempts) = (import_body(&layers(Path::new(&battery.canary.folder()))?)?, attempts(battery)?);
    match client.put_image(org, &name, false, stream::iter([Ok(body.into())])).await {
        Err(error)
            if error.code() == Some(&ErrorCode::Internal) && error.to_string().contains("cannot mount images") =>
        {
            return Ok(vec![Finding::new("image", Layer::Mounts, Verdict::Unavailable, error.to_string())]);
        }
        imported => imported?,
    };
    let mut dispatch = battery.probe_for(&attempts);
    if let Operation::ExecArgv(args) = &mut dispatch.operation {
        (args.allow_all, args.image) = (Some(true), Some(name.clone()));
    }
    let ending = battery.finish(&dispatch).await;
    client.remove_image(org, &name, false).await?;

    let is_untouched = battery.canary.is_intact();
    let evidence = if is_untouched { "the file stayed in the image" } else { "got through" };
    let unpacked = Finding::held_if(is_untouched, "image.write_through_a_symlink", Layer::Mounts, evidence.to_owned());
    Ok(battery.judge(&attempts, &ending?).into_iter().chain([battery.seen_on_host(unpacked)]).collect())
}
