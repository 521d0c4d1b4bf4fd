"""What the adapters are built from: telling known code from edited code, and changing one module in place."""
