"""Operations on circuits, and the queries made of them (Vergari et al., NeurIPS 2021)."""
