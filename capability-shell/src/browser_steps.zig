//! What each browser step does to the one page.

const std = @import("std");
const linux = std.os.linux;
const cdp = @import("browser_cdp.zig");
const files = @import("files.zig");
const Key = @import("browser_keys.zig").Key;
const nowMs = cdp.nowMs;

const page_script = @embedFile("browser_page.js");
const width_px = 1280;
const height_px = 800;
/// The APIs of language models refuse a higher image.
const screenshot_max_px = 8000;
const poll_ms = 50;
const element_wait_max_ms = 10_000;
/// A request to navigate, such as to a `mailto:` link, may never start to load.
const navigation_start_ms = 2000;
/// A page can replace its timers with ones that never fire.
const timer_wait_ms = 2000;
/// Settles after the timers that are due. Where scripts are off, no listener runs, and no timer would.
const after_timers =
    \\new Promise((resolve) => {
    \\  let wait = resolve;
    \\  const target = new EventTarget();
    \\  target.addEventListener("probe", () => (wait = () => setTimeout(resolve)));
    \\  target.dispatchEvent(new Event("probe"));
    \\  wait();
    \\})
;
/// A longer line is inserted at once, without key events.
const typed_max_bytes = 256;
/// Asked from the page's context after a certificate error. Without the proxy the request ends in the sandbox.
const portal_probe_host = "connectivitycheck.gstatic.com";

pub const Error = cdp.Error || error{Failed};

pub const Step = struct {
    action: enum { goto, click, waitFor, type, text, screenshot, pdf },
    url: []const u8 = "",
    selector: ?[]const u8 = null,
    text: []const u8 = "",
    path: []const u8 = "",
};

/// What a step reports. Its action says what `number` and `texts` mean, and a failure's first text says why.
pub const Outcome = struct {
    ending: enum(u32) { done, failed, tunnel_failed } = .done,
    number: u32 = 0,
    texts: [2][]const u8 = .{ "", "" },
};

pub const Page = struct {
    connection: cdp.Connection,
    /// For an expression or a file's content.
    work: []u8,
    /// How long one step may wait for the page.
    wait_ms: u32,
    /// What is left, in JSON, for all that the page says.
    text_budget_bytes: usize,
    /// Why the last `error.Failed` happened.
    failure: []const u8 = "",
    names: [256]u8 = undefined,

    /// Only this page's context knows the proxy, so the browser's own requests never reach it.
    pub fn open(page: *Page, proxy: []const u8) Error!void {
        const connection = &page.connection;
        var names = std.heap.FixedBufferAllocator.init(&page.names);
        const created = try connection.call("Target.createBrowserContext", .{ .proxyServer = proxy, .proxyBypassList = portal_probe_host });
        const context = try keep(&names, created.browserContextId);
        _ = try connection.call("Browser.setDownloadBehavior", .{ .behavior = "deny", .browserContextId = context });
        const target = try connection.call("Target.createTarget", .{ .url = "about:blank", .browserContextId = context });
        connection.main_frame = try keep(&names, target.targetId);
        const attached = try connection.call("Target.attachToTarget", .{ .targetId = connection.main_frame, .flatten = true });
        connection.session = try keep(&names, attached.sessionId);
        _ = try connection.call("Page.enable", struct {}{});
        _ = try connection.call("Fetch.enable", .{ .patterns = .{.{ .resourceType = "Document" }}, .handleAuthRequests = true });
        _ = try connection.call("Emulation.setFocusEmulationEnabled", .{ .enabled = true });
        const screen = .{ .width = width_px, .height = height_px, .deviceScaleFactor = 1, .mobile = false };
        _ = try connection.call("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn run(page: *Page, step: Step) Error!Outcome {
        const element_wait_ms = @min(page.wait_ms, element_wait_max_ms);
        switch (step.action) {
            .goto => return page.goto(step.url),
            .click => try page.click(try page.ask("aim", step.selector, element_wait_ms)),
            .waitFor => _ = try page.ask("exists", step.selector, page.wait_ms),
            .type => {
                _ = try page.ask("focus", step.selector, element_wait_ms);
                try page.typeText(step.text);
            },
            .text => {
                const whole = (try page.ask("text", step.selector, element_wait_ms)).text;
                const text = page.spend(whole);
                return .{ .texts = .{ text, "" }, .number = @intFromBool(text.len < whole.len) };
            },
            .screenshot => return page.save(step.path, try page.screenshot()),
            .pdf => return page.save(step.path, try page.connection.call("Page.printToPDF", .{ .printBackground = true })),
        }
        return .{};
    }

    fn goto(page: *Page, url: []const u8) Error!Outcome {
        const reply = try page.connection.call("Page.navigate", .{ .url = url });
        // An error status without a body is an answer like any other.
        const answered = reply.errorText.len == 0 or std.mem.endsWith(u8, reply.errorText, "HTTP_RESPONSE_CODE_FAILURE");
        if (!answered) return page.fail(reply.errorText);
        try page.awaitLoad();
        const found = try page.ask("describe", null, @min(page.wait_ms, element_wait_max_ms));
        return .{ .texts = .{ page.spend(found.url), page.spend(found.title) }, .number = @bitCast(found.status) };
    }

    fn click(page: *Page, at: cdp.Finding) Error!void {
        for ([_][]const u8{ "mouseMoved", "mousePressed", "mouseReleased" }, 0..) |kind, index| {
            const button: []const u8 = if (index == 0) "none" else "left";
            const event = .{ .type = kind, .x = at.x, .y = at.y, .button = button, .clickCount = @min(index, 1) };
            _ = try page.connection.call("Input.dispatchMouseEvent", event);
        }
        try page.awaitEffects();
    }

    fn typeText(page: *Page, text: []const u8) Error!void {
        var lines = std.mem.splitScalar(u8, text, '\n');
        while (lines.next()) |whole_line| {
            const line = std.mem.trimEnd(u8, whole_line, "\r");
            if (line.len > typed_max_bytes) {
                _ = try page.connection.call("Input.insertText", .{ .text = line });
            } else {
                var characters = std.unicode.Utf8View.initUnchecked(line).iterator();
                while (characters.nextCodepointSlice()) |character| try page.press(.of(character));
            }
            if (lines.peek() != null) try page.press(.enter);
        }
        try page.awaitEffects();
    }

    fn press(page: *Page, key: Key) Error!void {
        for ([_][]const u8{ "keyDown", "keyUp" }) |kind| {
            const event = .{
                .type = kind,
                .key = key.name,
                .text = key.text,
                .code = key.code,
                .windowsVirtualKeyCode = key.number,
                .modifiers = key.modifiers,
            };
            _ = try page.connection.call("Input.dispatchKeyEvent", event);
        }
    }

    fn screenshot(page: *Page) Error!cdp.Reply {
        _ = try page.connection.call("Page.bringToFront", struct {}{});
        const height = std.math.clamp((try page.ask("measure", null, page.wait_ms)).y, height_px, screenshot_max_px);
        const clip = .{ .x = 0, .y = 0, .width = width_px, .height = height, .scale = 1 };
        return page.connection.call("Page.captureScreenshot", .{ .clip = clip, .captureBeyondViewport = true });
    }

    fn save(page: *Page, path: []const u8, reply: cdp.Reply) Error!Outcome {
        const name = std.fmt.bufPrintZ(page.work, "./{s}", .{path}) catch return error.TooLarge;
        files.makeParents(name);
        const opened = linux.openat(linux.AT.FDCWD, name, .{ .ACCMODE = .WRONLY, .CREAT = true, .TRUNC = true }, 0o644);
        if (linux.E.init(opened) != .SUCCESS) return page.fail("the file cannot be made; is a file in the way of its folder?");
        defer _ = linux.close(@intCast(opened));
        const decoder = std.base64.standard.Decoder;
        const size = decoder.calcSizeForSlice(reply.data) catch return error.Malformed;
        if (size > page.work.len) return error.TooLarge;
        decoder.decode(page.work[0..size], reply.data) catch return error.Malformed;
        if (cdp.writeAll(@intCast(opened), page.work[0..size]) != .SUCCESS) return page.fail("the file does not fit the output");
        return .{ .number = @intCast(size) };
    }

    /// Asks the page's script until it sees no problem, or the time is up.
    fn ask(page: *Page, question: []const u8, selector: ?[]const u8, wait_ms: u32) Error!cdp.Finding {
        const arguments = std.json.fmt(.{ question, selector, page.text_budget_bytes }, .{});
        const expression = std.fmt.bufPrint(page.work, "({s})(...{f})", .{ page_script, arguments }) catch return error.TooLarge;
        const deadline_ms = nowMs() + wait_ms;
        while (true) {
            const finding = try page.evaluate(expression) orelse cdp.Finding{ .problem = "the page does not answer" };
            const problem = finding.problem orelse return finding;
            if (finding.fatal or nowMs() >= deadline_ms) return page.fail(problem);
            try page.connection.listen(poll_ms);
        }
    }

    /// Null if the script threw, or a navigation took its document away.
    fn evaluate(page: *Page, expression: []const u8) Error!?cdp.Finding {
        const params = .{ .expression = expression, .returnByValue = true, .awaitPromise = true };
        const reply = page.connection.call("Runtime.evaluate", params) catch |err| {
            return if (err == error.Rejected) null else err;
        };
        return reply.result.value;
    }

    /// Lets the page run its handlers, and follows a navigation that they began.
    fn awaitEffects(page: *Page) Error!void {
        // This one is answered once the page is no longer busy, however long that takes.
        _ = try page.evaluate("({})");
        const params = .{ .expression = after_timers, .awaitPromise = true };
        try page.connection.attempt("Runtime.evaluate", params, nowMs() + timer_wait_ms);
        try page.awaitLoad();
    }

    /// A page that never stops loading is used as it is.
    fn awaitLoad(page: *Page) Error!void {
        const connection = &page.connection;
        const start_ms = nowMs();
        while (connection.navigation != .idle) {
            const limit_ms = if (connection.navigation == .requested) navigation_start_ms else page.wait_ms;
            if (nowMs() - start_ms >= limit_ms) connection.navigation = .idle else try connection.listen(poll_ms);
        }
    }

    fn spend(page: *Page, text: []const u8) []const u8 {
        return within(&page.text_budget_bytes, text);
    }

    fn fail(page: *Page, why: []const u8) Error {
        page.failure = why;
        return error.Failed;
    }
};

/// As many whole characters as fit `budget_bytes` once they are escaped, which is then reduced by that.
pub fn within(budget_bytes: *usize, text: []const u8) []const u8 {
    var end: usize = 0;
    while (end < text.len) {
        const length = std.unicode.utf8ByteSequenceLength(text[end]) catch break;
        const cost_bytes: usize = switch (text[end]) {
            '"', '\\', '\n', '\r', '\t' => 2,
            0...8, 11, 12, 14...31, 127 => 6,
            else => length,
        };
        if (cost_bytes > budget_bytes.* or end + length > text.len) break;
        budget_bytes.* -= cost_bytes;
        end += length;
    }
    return text[0..end];
}

fn keep(names: *std.heap.FixedBufferAllocator, name: []const u8) Error![]const u8 {
    return names.allocator().dupe(u8, name) catch error.TooLarge;
}

test "text is cut between characters, at its size in JSON" {
    var budget_bytes: usize = 6;
    try std.testing.expectEqualStrings("a\nü", within(&budget_bytes, "a\nüü"));
    try std.testing.expectEqual(1, budget_bytes);
    try std.testing.expectEqualStrings("", within(&budget_bytes, "\x01"));
}
