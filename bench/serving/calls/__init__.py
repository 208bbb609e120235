"""What a call costs on the CPU, and how calls fare when all is not well."""
