"""What every stage uses: its context, the paths of the outputs, and skip markers."""
