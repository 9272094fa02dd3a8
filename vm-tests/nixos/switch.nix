# Nothing but `enable`, and a second generation to switch to.
{
  system.switch.enable = true;
  services.sandbox-supervisor.settings.admission.drainSeconds = 120;
  specialisation.next.configuration.services.sandbox-supervisor.profiles.default.environment.GENERATION =
    "next";
}
