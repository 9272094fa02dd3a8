const std = @import("std");

/// The programs that the supervisor embeds. `src/build_info/build.rs` names the same ones.
const programs = [_]struct { name: []const u8, root: []const u8 }{
    .{ .name = "sandbox-init", .root = "src/init.zig" },
    .{ .name = "capability-shell", .root = "src/shell.zig" },
    .{ .name = "probe", .root = "src/probe/main.zig" },
    .{ .name = "tool", .root = "src/tool/main.zig" },
};

pub fn build(b: *std.Build) void {
    const target = b.standardTargetOptions(.{ .default_target = .{ .cpu_model = .baseline } });
    const test_step = b.step("test", "Run the unit tests");
    const options = b.addOptions();
    options.addOption(bool, "controls", b.option(bool, "controls", "Let the tests expose the shell") orelse false);
    const imports = [_]std.Build.Module.Import{.{ .name = "options", .module = options.createModule() }};
    for (programs) |program| {
        const root = b.path(program.root);
        const executable = b.addExecutable(.{
            .name = program.name,
            .root_module = b.createModule(.{
                .root_source_file = root,
                .target = target,
                .imports = &imports,
                .optimize = .ReleaseSafe,
                .single_threaded = true,
                .strip = true,
            }),
        });
        // A Zig program raises its stack limit to this size as it starts, and the payload would inherit that.
        executable.stack_size = 64 * 1024;
        b.installArtifact(executable);
        const tested = b.createModule(.{ .root_source_file = root, .target = target, .imports = &imports });
        const tests = b.addTest(.{ .root_module = tested });
        test_step.dependOn(&b.addRunArtifact(tests).step);
    }
}
