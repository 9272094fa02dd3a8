//! Builds the Zig programs that the binary embeds, and records what this build is made of.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use sha2::{Digest, Sha256};

const ZIG_VERSION: &str = "0.15.2";
const PROGRAMS: [&str; 4] = ["sandbox-init", "capability-shell", "probe", "tool"];
const ZIG_SOURCES: [&str; 2] = ["capability-shell/build.zig", "capability-shell/src"];
const OTHER_SOURCES: [&str; 4] = ["Cargo.lock", "Cargo.toml", "policy", "src"];

fn main() {
    if let Err(message) = build() {
        eprintln!("{message}");
        std::process::exit(1);
    }
}

fn build() -> Result<(), String> {
    env::set_current_dir("../..").map_err(|error| error.to_string())?;
    let programs = match variable("SANDBOX_SUPERVISOR_ZIG_PROGRAMS") {
        Some(folder) => PathBuf::from(folder),
        None => build_programs()?,
    };
    println!("cargo::rustc-env=ZIG_PROGRAMS={}", programs.display());

    let mut build_id = Sha256::new();
    for name in PROGRAMS {
        build_id.update(Sha256::digest(read(&programs.join(name))?));
    }
    for source in OTHER_SOURCES.into_iter().filter(|source| Path::new(source).exists()) {
        println!("cargo::rerun-if-changed=../../{source}");
        hash_tree(Path::new(source), &mut build_id)?;
    }
    if let Some(bwrap) = variable("SANDBOX_SUPERVISOR_BWRAP") {
        println!("cargo::rerun-if-changed={bwrap}");
        let hash = Sha256::digest(read(Path::new(&bwrap))?);
        println!("cargo::rustc-env=RECORDED_BWRAP_PATH={bwrap}");
        println!("cargo::rustc-env=RECORDED_BWRAP_HASH=sha256:{hash:x}");
        build_id.update(hash);
    }
    // A build that can take a layer away must never pass for one that cannot.
    for name in ["TARGET", "PROFILE", "CARGO_FEATURE_CONTROLS"] {
        build_id.update(format!("{name}={:?}\n", env::var(name).ok()));
    }
    println!("cargo::rustc-env=BUILD_ID=sha256:{:x}", build_id.finalize());
    Ok(())
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
}

fn hash_tree(path: &Path, hasher: &mut Sha256) -> Result<(), String> {
    let Ok(entries) = fs::read_dir(path) else {
        hasher.update(path.as_os_str().as_encoded_bytes());
        hasher.update(Sha256::digest(read(path)?));
        return Ok(());
    };
    let mut children: Vec<PathBuf> = entries.flatten().map(|entry| entry.path()).collect();
    children.sort();
    children.iter().try_for_each(|child| hash_tree(child, hasher))
}

fn build_programs() -> Result<PathBuf, String> {
    let out = PathBuf::from(env::var("OUT_DIR").map_err(|error| error.to_string())?);
    let arch = env::var("CARGO_CFG_TARGET_ARCH").map_err(|error| error.to_string())?;
    let mut sources = Sha256::new();
    for source in ZIG_SOURCES {
        println!("cargo::rerun-if-changed=../../{source}");
        hash_tree(Path::new(source), &mut sources)?;
    }
    // This script also runs when only Rust has changed, and then Zig need not start at all.
    let (stamp, sources) = (out.join("zig-sources"), sources.finalize().to_vec());
    if fs::read(&stamp).ok().as_ref() != Some(&sources) {
        let cache = out.join("zig-cache");
        let mut zig = find_zig()?;
        zig.current_dir("capability-shell").args(["build", &format!("-Dtarget={arch}-linux"), "--prefix"]).arg(&out);
        zig.args(env::var_os("CARGO_FEATURE_CONTROLS").map(|_| "-Dcontrols"));
        zig.arg("--cache-dir").arg(&cache).arg("--global-cache-dir").arg(&cache);
        if !zig.status().is_ok_and(|status| status.success()) {
            return Err("`zig build` failed in capability-shell/".to_owned());
        }
        fs::write(stamp, sources).map_err(|error| error.to_string())?;
    }
    Ok(out.join("bin"))
}

fn find_zig() -> Result<Command, String> {
    let named = variable("ZIG");
    let candidates = match &named {
        Some(zig) => vec![vec![zig.as_str()]],
        None => vec![vec!["zig"], vec!["python3", "-m", "ziglang"]],
    };
    let mut seen = String::new();
    for words in candidates {
        let command = || {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]);
            command
        };
        let output = command().arg("version").output().ok().filter(|output| output.status.success());
        match output.as_ref().map(|output| String::from_utf8_lossy(output.stdout.trim_ascii())) {
            Some(version) if version == ZIG_VERSION => return Ok(command()),
            Some(version) => seen += &format!("\n  `{}` is version {version}", words.join(" ")),
            None => seen += &format!("\n  `{}` does not run", words.join(" ")),
        }
    }
    Err(format!(
        "Zig {ZIG_VERSION} is needed to build the programs that run inside a sandbox:{seen}\n\
         Run scripts/setup, or `python3 -m pip install ziglang=={ZIG_VERSION}`, or set ZIG to a Zig {ZIG_VERSION} binary."
    ))
}
