//! An image's `User`, looked up in its own /etc/passwd and /etc/group.

use std::io::{self, Read};

use anyhow::{Context, bail};
use client::normal_path;
use protocol::wire::ImageUser;
use tar::EntryType;

use super::Observer;
use super::layer::Layer;

const TABLE_MAX_BYTES: u64 = 16 << 20;
const LINKS_MAX: usize = 8;

/// `wish` is `USER` or `USER:GROUP`, each a name or a number. `None` is root.
pub fn resolve(wish: &str, layers: &mut [Layer], observer: &Observer) -> anyhow::Result<Option<ImageUser>> {
    look_up(wish, |path| read_file(path, layers, observer))
}

fn look_up(wish: &str, mut read: impl FnMut(&str) -> anyhow::Result<String>) -> anyhow::Result<Option<ImageUser>> {
    let (user, group) = wish.split_once(':').unwrap_or((wish, ""));
    let is_root = |name| ["", "0", "root"].contains(&name);
    if is_root(user) && is_root(group) {
        return Ok(None);
    }
    let mut found = match user.parse::<u32>() {
        _ if is_root(user) => ImageUser::default(),
        number => {
            let passwd = read("/etc/passwd")?;
            let listed = passwd.lines().find_map(|line| {
                let [name, _, uid, gid, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else { return None };
                let entry = ImageUser { uid: uid.parse().ok()?, gid: gid.parse().ok()?, home: normal_path("/", home) };
                number.as_ref().map_or(name == user, |&uid| uid == entry.uid).then_some(entry)
            });
            let unlisted = number.ok().map(|uid| ImageUser { uid, gid: 0, home: "/".to_owned() });
            listed.or(unlisted).with_context(|| format!("its user {user:?} is not in its /etc/passwd"))?
        }
    };
    if let Ok(gid) = group.parse() {
        found.gid = gid;
    } else if !group.is_empty() {
        let groups = read("/etc/group")?;
        let gid = groups
            .lines()
            .find_map(|line| line.strip_prefix(group)?.strip_prefix(':')?.split(':').nth(1)?.parse().ok());
        found.gid = gid.with_context(|| format!("its group {group:?} is not in its /etc/group"))?;
    }
    Ok(Some(found))
}

/// What one layer says of a path.
enum Finding {
    Text(String),
    Link(String),
    Nothing,
}

/// The text of a file in the whole image, which is empty if there is none.
fn read_file(path: &str, layers: &mut [Layer], observer: &Observer) -> anyhow::Result<String> {
    let mut wanted = path.to_owned();
    'links: for _ in 0..LINKS_MAX {
        for (index, layer) in layers.iter_mut().enumerate().rev() {
            match layer.preview(observer).and_then(|tar| find(tar, &wanted)) {
                Ok(Finding::Text(text)) => return Ok(text),
                Ok(Finding::Link(target)) => {
                    wanted = target;
                    continue 'links;
                }
                Ok(Finding::Nothing) => {}
                Err(error) => bail!(layer.failure(index, &error)),
            }
        }
        return Ok(String::new());
    }
    bail!("its {path} leads through too many links")
}

fn find(tar: impl Read, wanted: &str) -> io::Result<Finding> {
    let beneath = |folder: &str| wanted.strip_prefix(folder).filter(|rest| rest.is_empty() || rest.starts_with('/'));
    let mut finding = Finding::Nothing;
    for entry in tar::Archive::new(tar).entries()? {
        let entry = entry?;
        let path = normal_path("/", &String::from_utf8_lossy(&entry.path_bytes()));
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        let hidden = name
            .strip_prefix(".wh.")
            .map(|name| if name == ".wh..opq" { folder.to_owned() } else { format!("{folder}/{name}") });
        if hidden.is_some_and(|hidden| beneath(&hidden).is_some()) {
            // It hides what is below, and not a later entry of this layer.
            finding = Finding::Text(String::new());
        }
        let Some(rest) = beneath(&path) else { continue };
        let target = String::from_utf8_lossy(&entry.link_name_bytes().unwrap_or_default()).into_owned() + rest;
        match entry.header().entry_type() {
            EntryType::Symlink => return Ok(Finding::Link(normal_path(folder, &target))),
            EntryType::Link => return Ok(Finding::Link(normal_path("/", &target))),
            EntryType::Regular if rest.is_empty() => {
                let mut bytes = Vec::new();
                entry.take(TABLE_MAX_BYTES).read_to_end(&mut bytes)?;
                return Ok(Finding::Text(String::from_utf8_lossy(&bytes).into_owned()));
            }
            _ => {}
        }
    }
    Ok(finding)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::layer::{Content, Slice};

    #[test]
    fn a_user_is_a_name_or_a_number_with_or_without_a_group() {
        let files = |path: &str| {
            Ok(if path == "/etc/group" {
                "staffer:x:7:\nstaff:x:50:app"
            } else {
                "odd\napp:x:1000:100::/srv/app/:/bin/sh"
            }
            .to_owned())
        };
        let found = |wish| look_up(wish, files).unwrap().map(|user| format!("{}:{} {}", user.uid, user.gid, user.home));
        assert_eq!(["", "root", "0:0"].map(found), [None, None, None]);
        let expected = ["1000:100 /srv/app", "1000:100 /srv/app", "1000:50 /srv/app", "7:0 /", "7:8 /", "0:50 /root"];
        assert_eq!(["app", "1000", "app:staff", "7", "7:8", "root:staff"].map(|wish| found(wish).unwrap()), expected);
        for (wish, cause) in [("nobody", "/etc/passwd"), ("app:wheel", "/etc/group")] {
            assert!(look_up(wish, files).unwrap_err().to_string().contains(cause));
        }
    }

    /// An entry's text is a symlink's target if it begins with `@`.
    fn layer(entries: &[(&str, &str)]) -> Layer {
        let mut builder = tar::Builder::new(Vec::new());
        for (path, text) in entries {
            let mut header = tar::Header::new_gnu();
            if let Some(target) = text.strip_prefix('@') {
                header.set_entry_type(EntryType::Symlink);
                header.set_size(0);
                builder.append_link(&mut header, path, target).unwrap();
            } else {
                header.set_size(text.len() as u64);
                builder.append_data(&mut header, path, text.as_bytes()).unwrap();
            }
        }
        Layer { hash: None, content: Content::Stored(Slice::spooled(&builder.into_inner().unwrap()[..]).unwrap()) }
    }

    #[test]
    fn the_top_layer_decides_and_links_stay_in_the_image() {
        let passwd = |top: &[(&str, &str)]| {
            let mut layers = [layer(&[("etc/passwd", "lower"), ("store/passwd", "stored")]), layer(top)];
            read_file("/etc/passwd", &mut layers, &(Arc::new(drop) as Observer)).map_err(|error| error.to_string())
        };
        assert_eq!(passwd(&[("etc/passwd-", "other")]).unwrap(), "lower");
        assert_eq!(passwd(&[("etc/.wh..wh..opq", ""), ("./etc/passwd", "upper")]).unwrap(), "upper");
        for whiteout in ["etc/.wh.passwd", ".wh.etc", "etc/.wh..wh..opq"] {
            assert_eq!(passwd(&[(whiteout, "")]).unwrap(), "");
        }
        assert_eq!(passwd(&[("etc/passwd", "@../../../store/passwd")]).unwrap(), "stored");
        assert_eq!(passwd(&[("etc", "@/store")]).unwrap(), "stored");
        assert!(passwd(&[("etc/passwd", "@/etc/passwd")]).unwrap_err().contains("too many links"));
    }
}
