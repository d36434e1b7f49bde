"""Writers: from columns to an output file."""
